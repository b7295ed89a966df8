#include "stalls/call_sites.h"

#include "output/enter.h"
#include "stacks/blame.h"
#include "stacks/python/source_line.h"
#include "stacks/python/stack.h"

#define MAX_SITES 1024
#define BUCKETS (2 * MAX_SITES)
/* Enough to get from a framework's wrappers out to the user's line. */
#define FRAMES_IN_KEY 10

static struct site {
    int line;       /* 0 for native code, whose library is then the file */
    int64_t offset; /* into that library */
    char file[512], function[FG_NAME_SIZE], source[120];
} *sites;
static int site_count;

static struct {
    uint64_t key;
    int site;
} buckets[BUCKETS];

/* Never 0, which marks a free bucket. */
static uint64_t key_of(uintptr_t caller)
{
    return fg_python_quick_hash(caller, FRAMES_IN_KEY) | 1;
}

static size_t bucket_of(uint64_t key)
{
    size_t bucket = (key >> 1) % BUCKETS;
    for (uint64_t found; (found = __atomic_load_n(&buckets[bucket].key, __ATOMIC_ACQUIRE));) {
        if (found == key)
            break;
        bucket = (bucket + 1) % BUCKETS;
    }
    return bucket;
}

static void describe(struct site *site, struct fg_blame *blame)
{
    if (blame->where.file[0] && !blame->is_borrowed) {
        site->line = blame->where.line;
        fg_copy(site->file, sizeof site->file, blame->where.file);
        fg_copy(site->function, sizeof site->function, blame->where.function);
        fg_source_line(&blame->where, site->source, sizeof site->source);
        return;
    }
    struct fg_native_stack *stack = fg_blame_native_stack(blame);
    const int own = fg_native_first_own_frame(stack);
    if (own < 0)
        return;
    fg_native_name(stack);
    site->offset = (int64_t)(stack->frames[own].address - stack->frames[own].object.base);
    fg_object_path(&stack->frames[own].object, site->file, sizeof site->file);
    fg_copy(site->function, sizeof site->function, stack->symbols[own]);
}

static int add_site(uintptr_t caller)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    int number = 0;
    sites = sites ?: fg_map(MAX_SITES * sizeof *sites);
    if (sites && site_count < MAX_SITES) {
        describe(&sites[site_count], fg_blame_now());
        number = ++site_count;
        /* Compute the key again: frames are hashed only once a stack has been read in full. */
        const uint64_t key = key_of(caller);
        const size_t bucket = bucket_of(key);
        buckets[bucket].site = number;
        __atomic_store_n(&buckets[bucket].key, key, __ATOMIC_RELEASE);
    }
    return number;
}

int fg_call_site_now(uintptr_t caller)
{
    const uint64_t key = key_of(caller);
    const size_t bucket = bucket_of(key);
    if (buckets[bucket].key == key)
        return buckets[bucket].site;
    return site_count < MAX_SITES ? add_site(caller) : 0;
}

void fg_call_site_write(int number, struct fg_text *json)
{
    const struct site *site = number > 0 && number <= site_count ? &sites[number - 1] : NULL;
    if (!site || !site->file[0])
        return;
    fg_json_open(json, site->line ? "where" : "caller", '{');
    fg_json_string(json, site->line ? "file" : "library", site->file);
    fg_json_number(json, site->line ? "line" : "offset", site->line ? site->line : site->offset);
    fg_json_string(json, site->line ? "function" : "symbol", site->function);
    fg_json_close(json, '}');
    fg_json_string(json, "source", site->source);
}
