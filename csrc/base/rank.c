#include "base/rank.h"

#include <string.h>

#include "base/json.h"
#include "base/procfs.h"
#include "launchers.h"

/* The rows are in forkguard/_util/launchers.py, in order of preference. */
static const struct {
    const char *name, *rank, *size, *launch_id;
} launchers[FG_LAUNCHER_COUNT] = {FG_LAUNCHER_ROWS};

/* A leader is the first process of a run or of a rank. FORKGUARD_LINEAGE holds what the nearest
 * leader saw: each launcher's rank, its own pid, and the launcher that it chose. A launcher whose
 * rank differs from that was started since, so it is the innermost. The fields have a fixed width
 * so that the value can be rewritten in place, without setenv. */
enum {
    LEADER_FIELD = FG_LAUNCHER_COUNT,
    CHOICE_FIELD,
    FIELD_COUNT
};

static int number_from(const char *name)
{
    const char *value = fg_getenv(name), *rest = "";
    const int64_t number = value ? fg_parse_number(value, &rest) : -1;
    return *rest || number > INT32_MAX ? -1 : (int)number;
}

static bool is_set(const char *name)
{
    const char *value = fg_getenv(name);
    return value && *value;
}

/* Searches only the first two arguments. */
static bool command_line_contains(pid_t pid, const char *text)
{
    char words[256] = "";
    fg_read_file(fg_proc_path(pid, 0, "cmdline").text, words, sizeof words - 1);
    return strstr(words, text) || strstr(words + strlen(words) + 1, text);
}

/* This and is_set_by_slurm follow forkguard/_util/ranks.py, which has the reasons. */
static __attribute__((noinline)) bool is_in_slurm_script_or_shell(void)
{
    if (!is_set("SLURM_JOB_ID") || !fg_env_equals("SLURM_PROCID", "0"))
        return false;
    if (!fg_getenv("SLURM_STEP_ID") || fg_env_equals("SLURM_STEP_ID", "4294967290"))
        return true;
    const pid_t pid = number_from("SLURM_TASK_PID");
    struct fg_task task;
    if (!fg_task_read(pid, 0, &task) && !fg_task_read(0, 0, &task))
        return false;
    if (task.parent && command_line_contains(task.parent, ".batch]"))
        return true;
    if (!is_set("SLURM_PTY_PORT"))
        return false;
    /* Unlike Python, the shim may be in the shell itself. */
    const bool is_first_of_many = pid == fg_pid() && !fg_env_equals("SLURM_STEP_NUM_TASKS", "1") &&
                                  !fg_ends_with(task.name, "sh");
    return command_line_contains(pid, "/slurm_script") || (task.has_terminal && !is_first_of_many);
}

static bool is_set_by_slurm(int launcher)
{
    if (launcher == FG_LAUNCHER_PMIX) {
        const char *name = fg_getenv("PMIX_NAMESPACE");
        return name && fg_starts_with(name, "slurm.pmix.");
    }
    if (launcher == FG_LAUNCHER_PMI)
        return is_set("PMI_JOBID") && !is_set("MPI_LOCALRANKID") && !is_set("FLUX_TASK_RANK");
    return launcher == FG_LAUNCHER_SLURM;
}

/* Whether Slurm or a lone MPI process set this launcher's variables, and there is no rank. */
static bool is_false_rank(int launcher)
{
    if (launcher == FG_LAUNCHER_PMIX && fg_env_equals("OMPI_MCA_ess", "singleton"))
        return true;
    /* Computed once, at start-up: it reads /proc, and needs more stack than a fork may have. */
    static bool is_known, is_script_or_shell;
    if (!is_known)
        is_script_or_shell = is_in_slurm_script_or_shell();
    is_known = true;
    return is_script_or_shell && is_set_by_slurm(launcher);
}

static int rank_from(int launcher)
{
    const int rank = is_false_rank(launcher) ? -1 : number_from(launchers[launcher].rank);
    return rank > FG_MAX_WORLD_SIZE ? -1 : rank;
}

static char *inherited_lineage(void)
{
    char *value = fg_getenv("FORKGUARD_LINEAGE");
    return value && strlen(value) == FIELD_COUNT * FG_LINEAGE_FIELD_WIDTH ? value : NULL;
}

/* Under install() there is no variable, so the process keeps what it first saw here. */
static char own_lineage[FIELD_COUNT * FG_LINEAGE_FIELD_WIDTH + 1];

static char *lineage(void)
{
    return own_lineage[0] ? own_lineage : inherited_lineage();
}

/* Fields hold number + 1, so that all zeros means "none". */
static bool field_equals(const char *fields, int field, int number)
{
    char digits[FG_LINEAGE_FIELD_WIDTH + 1];
    struct fg_text text = FG_TEXT(digits);
    fg_text_hex(&text, (uint32_t)number + 1, FG_LINEAGE_FIELD_WIDTH);
    return memcmp(fields + field * FG_LINEAGE_FIELD_WIDTH, digits, FG_LINEAGE_FIELD_WIDTH) == 0;
}

/* Returns the preferred launcher whose rank is set and differs from that lineage's, or -1. */
static int first_launcher(const char *differing_from)
{
    /* Index -1 tries torchrun first: it runs inside other launchers, almost never around one. */
    for (int i = is_set("TORCHELASTIC_RUN_ID") ? -1 : 0; i < FG_LAUNCHER_COUNT; i++) {
        const int launcher = i < 0 ? FG_LAUNCHER_TORCH : i, rank = rank_from(launcher);
        if (rank >= 0 && !(differing_from && field_equals(differing_from, launcher, rank)))
            return launcher;
    }
    return -1;
}

static int innermost_launcher(void)
{
    const char *fields = lineage();
    const int newest = first_launcher(fields);
    if (newest >= 0 || !fields || field_equals(fields, CHOICE_FIELD, -1))
        return newest;
    for (int launcher = 0; launcher < FG_LAUNCHER_COUNT; launcher++) {
        if (field_equals(fields, CHOICE_FIELD, launcher) && rank_from(launcher) >= 0)
            return launcher;
    }
    return first_launcher(NULL);
}

bool fg_is_in_ray(void)
{
    return is_set(FG_RAYLET);
}

const char *fg_ray_worker_name(void)
{
    static char title[FG_NAME_SIZE];
    const bool has_title =
        fg_is_in_ray() && fg_read_file("/proc/self/cmdline", title, sizeof title);
    return has_title && fg_starts_with(title, "ray::") ? title : NULL;
}

/* A rank that Ray's worker starts with is that of the task which started Ray on this host. */
static bool is_ray_worker(void)
{
    return fg_is_in_ray() && number_from(FG_RAYLET) == syscall(SYS_getppid);
}

static void write_lineage(char *fields)
{
    const int choice = is_ray_worker() ? -1 : innermost_launcher();
    char value[sizeof own_lineage];
    struct fg_text text = FG_TEXT(value);
    for (int field = 0; field < FIELD_COUNT; field++) {
        const int number = field == LEADER_FIELD   ? fg_pid()
                           : field == CHOICE_FIELD ? choice
                                                   : rank_from(field);
        fg_text_hex(&text, (uint32_t)number + 1, FG_LINEAGE_FIELD_WIDTH);
    }
    memcpy(fields, value, text.length);
}

struct fg_rank fg_rank_read(void)
{
    static bool has_read;
    if (!lineage() || (!has_read && is_ray_worker()))
        write_lineage(lineage() ?: own_lineage);
    has_read = true;
    const int launcher = innermost_launcher();
    if (launcher < 0)
        return (struct fg_rank){-1, -1};
    return (struct fg_rank){rank_from(launcher), number_from(launchers[launcher].size)};
}

struct fg_rank fg_rank_from_lightning(void)
{
    const struct fg_rank place = {number_from("LOCAL_RANK"), number_from("WORLD_SIZE")};
    const bool is_known = number_from("NODE_RANK") == 0 && place.rank < place.world_size;
    return is_known ? place : (struct fg_rank){-1, -1};
}

bool fg_rank_is_in(char *const *environment)
{
    for (; environment && *environment; environment++) {
        for (int launcher = 0; launcher < FG_LAUNCHER_COUNT; launcher++) {
            /* A batch script has Slurm's rank variable too, but no step. */
            const char *name = launcher == FG_LAUNCHER_SLURM ? launchers[launcher].launch_id
                                                             : launchers[launcher].rank;
            const char *rest =
                fg_starts_with(*environment, name) ? *environment + strlen(name) : "";
            if (*rest == '=' && fg_parse_number(rest + 1, NULL) >= 0 &&
                !(is_false_rank(launcher) && fg_env_equals(name, rest + 1)))
                return true;
        }
    }
    return false;
}

#define ATTEMPT "TORCHELASTIC_RESTART_COUNT"

int64_t fg_rank_launch(void)
{
    const int launcher = innermost_launcher();
    const char *id = launcher < 0 ? NULL : fg_getenv(launchers[launcher].launch_id);
    const char *attempt = fg_getenv(ATTEMPT) ?: "";
    return id ? (int64_t)(fg_hash_string(fg_hash_string(FG_HASH_START, id), attempt) >> 32) : 0;
}

bool fg_rank_is_restarted(void)
{
    return fg_env_is_true("HOROVOD_ELASTIC") ||
           fg_parse_number(fg_getenv(ATTEMPT) ?: "0", NULL) <
               fg_parse_number(fg_getenv("TORCHELASTIC_MAX_RESTARTS") ?: "0", NULL);
}

static const char *launcher_name(int launcher)
{
    /* RANK alone does not mean torchrun: scripts copy another launcher's rank into it. */
    return launcher == FG_LAUNCHER_TORCH && is_set("TORCHELASTIC_RUN_ID")
               ? "torchrun"
               : launchers[launcher].name;
}

void fg_rank_write_launchers(struct fg_text *json)
{
    const int innermost = innermost_launcher();
    fg_json_open(json, "launchers", '[');
    if (innermost >= 0)
        fg_json_string(json, NULL, launcher_name(innermost));
    for (int launcher = 0; launcher < FG_LAUNCHER_COUNT; launcher++) {
        if (launcher != innermost && rank_from(launcher) >= 0)
            fg_json_string(json, NULL, launcher_name(launcher));
    }
    fg_json_close(json, ']');
}

bool fg_is_slurm_task(void)
{
    return number_from("SLURM_TASK_PID") == fg_pid();
}

bool fg_rank_claim_lead(void)
{
    char *fields = inherited_lineage();
    if (!fields)
        return true;
    const bool is_first = field_equals(fields, LEADER_FIELD, -1);
    const bool follows_exec = field_equals(fields, LEADER_FIELD, fg_pid());
    if (!is_first && !follows_exec && !fg_is_slurm_task() && first_launcher(fields) < 0)
        return false;
    write_lineage(fields);
    return true;
}
