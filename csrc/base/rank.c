#include "base/rank.h"

#include <string.h>

#include "base/json.h"
#include "base/procfs.h"

/* In the order of preference, for when several launchers' variables appear at once. */
enum {
    OPEN_MPI,
    PMIX,
    PMI,
    HOROVOD,
    TORCH,
    SLURM,
    LAUNCHER_COUNT
};

static const struct {
    const char *name, *rank, *size;
    const char *job; /* the same in all ranks of one launch, if it is set */
} launchers[LAUNCHER_COUNT] = {
    [OPEN_MPI] = {"open-mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"},
    [PMIX] = {"pmix", "PMIX_RANK", "SLURM_STEP_NUM_TASKS", "PMIX_NAMESPACE"},
    [PMI] = {"pmi", "PMI_RANK", "PMI_SIZE", "PMI_JOBID"},
    [HOROVOD] = {"horovod", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_PORT"},
    [TORCH] = {"torch", "RANK", "WORLD_SIZE", "MASTER_PORT"},
    [SLURM] = {"slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"},
};

/* FORKGUARD_LINEAGE is what the nearest leader saw: its pid, the launcher that it believed, and
 * each launcher's rank. The launcher whose rank differs from it is the innermost. The width is
 * fixed so that the value can be rewritten in place, with no setenv. */
#define FIELD_WIDTH 8
enum {
    LEADER_FIELD = LAUNCHER_COUNT,
    CHOICE_FIELD,
    FIELD_COUNT
};

static int small_number(const char *name)
{
    const char *value = fg_getenv(name), *rest = "";
    const int64_t number = value ? fg_parse_number(value, &rest) : -1;
    return *rest || number > INT32_MAX ? -1 : (int)number;
}

static bool has_value(const char *name, const char *wanted)
{
    const char *value = fg_getenv(name);
    return value && strcmp(value, wanted) == 0;
}

/* Looks at its first two words. */
static bool command_line_holds(pid_t pid, const char *text)
{
    char words[256] = "";
    fg_read_file(fg_proc_path(pid, 0, "cmdline").text, words, sizeof words - 1);
    return strstr(words, text) || strstr(words + strlen(words) + 1, text);
}

/* This and the next follow forkguard/_util/ranks.py, which has the reasons. */
static __attribute__((noinline)) bool is_in_batch_script_or_shell(void)
{
    if (!fg_getenv("SLURM_JOB_ID") || !has_value("SLURM_PROCID", "0"))
        return false;
    if (!fg_getenv("SLURM_STEP_ID") || has_value("SLURM_STEP_ID", "4294967290"))
        return true;
    const pid_t pid = small_number("SLURM_TASK_PID");
    struct fg_task task;
    if (!fg_task_read(pid, 0, &task) && !fg_task_read(0, 0, &task))
        return false;
    if (task.parent && command_line_holds(task.parent, ".batch]"))
        return true;
    if (!fg_getenv("SLURM_PTY_PORT"))
        return false;
    /* Unlike Python, the shim may be in the shell itself. */
    const bool is_first_of_many = pid == fg_pid() && !has_value("SLURM_STEP_NUM_TASKS", "1") &&
                                  !fg_ends_with(task.name, "sh");
    return command_line_holds(pid, "/slurm_script") || (task.has_terminal && !is_first_of_many);
}

static bool is_from_slurm(int launcher)
{
    if (launcher == PMIX) {
        const char *name = fg_getenv("PMIX_NAMESPACE");
        return name && fg_starts_with(name, "slurm.pmix.");
    }
    if (launcher == PMI)
        return fg_getenv("PMI_JOBID") && !fg_getenv("MPI_LOCALRANKID") &&
               !fg_getenv("FLUX_TASK_RANK");
    return launcher == SLURM;
}

/* Whether this launcher's variables are set though the process is no rank. */
static bool is_outside_slurm_task(int launcher)
{
    /* Found once, as the program starts: it takes /proc, and more stack than a fork may have. */
    static bool is_known, is_outside;
    if (!is_known)
        is_outside = is_in_batch_script_or_shell();
    is_known = true;
    return is_outside && is_from_slurm(launcher);
}

static int rank_from(int launcher)
{
    return is_outside_slurm_task(launcher) ? -1 : small_number(launchers[launcher].rank);
}

static char *inherited_lineage(void)
{
    char *value = fg_getenv("FORKGUARD_LINEAGE");
    return value && strlen(value) == FIELD_COUNT * FIELD_WIDTH ? value : NULL;
}

/* Under install() there is no variable, and the process remembers its own first look. */
static char own_lineage[FIELD_COUNT * FIELD_WIDTH + 1];

static char *lineage(void)
{
    return own_lineage[0] ? own_lineage : inherited_lineage();
}

/* Fields hold number + 1, so that all zeros means "none". */
static bool field_holds(const char *fields, int field, int number)
{
    char digits[FIELD_WIDTH + 1];
    struct fg_text text = FG_TEXT(digits);
    fg_text_hex(&text, (uint32_t)number + 1, FIELD_WIDTH);
    return memcmp(fields + field * FIELD_WIDTH, digits, FIELD_WIDTH) == 0;
}

static int first_launcher(const char *differing_from)
{
    /* torchrun runs inside other launchers, and next to never around one. */
    for (int i = fg_getenv("TORCHELASTIC_RUN_ID") ? -1 : 0; i < LAUNCHER_COUNT; i++) {
        const int launcher = i < 0 ? TORCH : i, rank = rank_from(launcher);
        if (rank >= 0 && !(differing_from && field_holds(differing_from, launcher, rank)))
            return launcher;
    }
    return -1;
}

static int innermost_launcher(void)
{
    const char *fields = lineage();
    const int newest = first_launcher(fields);
    if (newest >= 0 || !fields)
        return newest;
    for (int launcher = 0; launcher < LAUNCHER_COUNT; launcher++) {
        if (field_holds(fields, CHOICE_FIELD, launcher) && rank_from(launcher) >= 0)
            return launcher;
    }
    return first_launcher(NULL);
}

static void write_lineage(char *fields)
{
    char value[sizeof own_lineage];
    struct fg_text text = FG_TEXT(value);
    for (int field = 0; field < FIELD_COUNT; field++) {
        const int number = field == LEADER_FIELD   ? fg_pid()
                           : field == CHOICE_FIELD ? innermost_launcher()
                                                   : rank_from(field);
        fg_text_hex(&text, (uint32_t)number + 1, FIELD_WIDTH);
    }
    memcpy(fields, value, text.length);
}

struct fg_rank fg_rank_read(void)
{
    if (!lineage())
        write_lineage(own_lineage);
    const int launcher = innermost_launcher();
    if (launcher < 0)
        return (struct fg_rank){-1, -1};
    return (struct fg_rank){rank_from(launcher), small_number(launchers[launcher].size)};
}

bool fg_rank_is_in(char *const *environment)
{
    for (; environment && *environment; environment++) {
        for (int launcher = 0; launcher < LAUNCHER_COUNT; launcher++) {
            /* A batch script has Slurm's rank variable too, but no step. */
            const char *name = launcher == SLURM ? launchers[SLURM].job : launchers[launcher].rank;
            const char *rest =
                fg_starts_with(*environment, name) ? *environment + strlen(name) : "";
            if (*rest == '=' && fg_parse_number(rest + 1, NULL) >= 0 &&
                !(is_outside_slurm_task(launcher) && has_value(name, rest + 1)))
                return true;
        }
    }
    return false;
}

int64_t fg_rank_launch(void)
{
    const int launcher = innermost_launcher();
    const char *job = launcher < 0 ? NULL : fg_getenv(launchers[launcher].job);
    return job ? (int64_t)(fg_hash_string(FG_HASH_START, job) >> 32) : 0;
}

static const char *launcher_name(int launcher)
{
    /* Scripts set RANK too, to a rank that they have from another launcher. */
    return launcher == TORCH && fg_getenv("TORCHELASTIC_RUN_ID") ? "torchrun"
                                                                 : launchers[launcher].name;
}

void fg_rank_write_launchers(struct fg_text *json)
{
    const int innermost = innermost_launcher();
    fg_json_open(json, "launchers", '[');
    if (innermost >= 0)
        fg_json_string(json, NULL, launcher_name(innermost));
    for (int launcher = 0; launcher < LAUNCHER_COUNT; launcher++) {
        if (launcher != innermost && rank_from(launcher) >= 0)
            fg_json_string(json, NULL, launcher_name(launcher));
    }
    fg_json_close(json, ']');
}

bool fg_rank_claim_lead(void)
{
    char *fields = inherited_lineage();
    if (!fields)
        return true;
    const bool is_first = field_holds(fields, LEADER_FIELD, -1);
    const bool follows_exec = field_holds(fields, LEADER_FIELD, fg_pid());
    if (!is_first && !follows_exec && first_launcher(fields) < 0)
        return false;
    write_lineage(fields);
    return true;
}
