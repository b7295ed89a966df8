#include "stalls/calls/sites.h"

#include "output/enter.h"
#include "stacks/blame.h"
#include "stacks/memory.h"
#include "stacks/python/source_line.h"
#include "stacks/python/stack.h"

#define MAX_SITES 1024
#define BUCKETS (2 * MAX_SITES)
/* Enough to get from a framework's wrappers out to the user's line. */
#define FRAMES_IN_KEY 10
#define MAX_BINDING_FRAMES 6
#define MAX_BINDING_BYTES 8192
#define MAX_REFERRED 128

static struct site {
    int line;       /* 0 for native code, whose library is then the file */
    int64_t offset; /* into that library */
    char file[512], function[FG_NAME_SIZE], source[120];
} *sites;
static int site_count;

static struct bucket {
    uint64_t key;
    uint16_t site;
    /* If the caller is only a binding, such as Fortran's: where its own return address lies, in
     * bytes above the call's frame. That address then tells the sites apart. */
    uint16_t outer_offset;
} buckets[BUCKETS];
static int bucket_count;

static uint16_t referred[MAX_REFERRED];
static int referred_count;

/* Never 0, which marks a free bucket. */
static uint64_t key_of(uintptr_t address)
{
    return fg_python_quick_hash(address, FRAMES_IN_KEY) | 1;
}

static struct bucket *bucket_of(uint64_t key)
{
    size_t bucket = (key >> 1) % BUCKETS;
    for (uint64_t found; (found = __atomic_load_n(&buckets[bucket].key, __ATOMIC_ACQUIRE));) {
        if (found == key)
            break;
        bucket = (bucket + 1) % BUCKETS;
    }
    return &buckets[bucket];
}

static void add_bucket(uint64_t key, uint16_t site, uint16_t outer_offset)
{
    struct bucket *bucket = bucket_of(key);
    bucket->site = site;
    bucket->outer_offset = outer_offset;
    __atomic_store_n(&bucket->key, key, __ATOMIC_RELEASE);
    bucket_count++;
}

/* A profiler has MPI's names for its functions. */
static bool is_binding(const struct fg_native_stack *stack, size_t frame)
{
    const char *library = fg_object_name(&stack->frames[frame].object);
    return fg_starts_with(library, "libmpi") || fg_starts_with(library, "libnccl") ||
           fg_starts_with(stack->symbols[frame], "MPI_");
}

/* Returns the return address of the job's own call if a binding lies between, and else 0. */
static uintptr_t describe(struct site *site, struct fg_blame *blame)
{
    if (blame->where.file[0] && !blame->is_borrowed) {
        site->line = blame->where.line;
        fg_copy(site->file, sizeof site->file, blame->where.file);
        fg_copy(site->function, sizeof site->function, blame->where.function);
        fg_source_line(&blame->where, site->source, sizeof site->source);
        return 0;
    }
    struct fg_native_stack *stack = fg_blame_native_stack(blame);
    const int first = fg_native_first_own_frame(stack);
    if (first < 0 || fg_python_own_thread())
        return 0;
    fg_native_name(stack);
    size_t own = first;
    for (size_t frame = own; frame < MAX_BINDING_FRAMES && frame + 1 < stack->depth; frame++)
        own = is_binding(stack, frame) ? frame + 1 : own;
    site->offset = (int64_t)(stack->frames[own].address - stack->frames[own].object.base);
    fg_object_path(&stack->frames[own].object, site->file, sizeof site->file);
    fg_copy(site->function, sizeof site->function, stack->symbols[own]);
    return (int)own == first ? 0 : stack->frames[own].address + 1;
}

static uint16_t offset_of(uintptr_t return_address, uintptr_t frame)
{
    for (uint16_t offset = sizeof frame; offset < MAX_BINDING_BYTES; offset += sizeof frame) {
        if (fg_word_at(frame + offset, false) == return_address)
            return offset;
    }
    return 0;
}

/* "outer" is the job's own return address, if the caller is already known to be a binding. */
static __attribute__((noinline)) uint16_t add_site(struct fg_caller caller, uintptr_t outer)
{
    FG_SCOPED const struct fg_held held = fg_enter();
    sites = sites ?: fg_map(MAX_SITES * sizeof *sites);
    if (!sites || bucket_count >= MAX_SITES)
        return 0;
    const uintptr_t found = describe(&sites[site_count++], fg_blame_now());
    const uint16_t offset = found && !outer ? offset_of(found, caller.frame) : 0;
    /* Compute the keys again: frames are hashed only once a stack has been read in full. */
    if (offset)
        add_bucket(key_of(caller.address), 0, offset);
    /* If a binding's callers cannot be told apart, the first one's line would be wrong for some. */
    const uint16_t site = found && !outer && !offset ? 0 : (uint16_t)site_count;
    add_bucket(key_of(offset ? found : outer ?: caller.address), site, 0);
    return site;
}

uint16_t fg_call_site_now(struct fg_caller caller)
{
    const struct bucket *bucket = bucket_of(key_of(caller.address));
    uintptr_t outer = 0;
    if (bucket->key && bucket->outer_offset) {
        outer = *(const uintptr_t *)(caller.frame + bucket->outer_offset) ?: 1;
        bucket = bucket_of(key_of(outer));
    }
    if (bucket->key)
        return bucket->site;
    return bucket_count < MAX_SITES ? add_site(caller, outer) : 0;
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

int fg_call_site_refer(int site)
{
    for (int i = 0; i < referred_count; i++) {
        if (referred[i] == site)
            return i;
    }
    if (!site || referred_count == MAX_REFERRED)
        return -1;
    referred[referred_count] = (uint16_t)site;
    return referred_count++;
}

void fg_call_sites_write(struct fg_text *json)
{
    fg_json_open(json, "sites", '[');
    for (int i = 0; i < referred_count; i++) {
        fg_json_open(json, NULL, '{');
        if (fg_text_room(json) > json->size / 3)
            fg_call_site_write(referred[i], json);
        fg_json_close(json, '}');
    }
    fg_json_close(json, ']');
    referred_count = 0;
}
