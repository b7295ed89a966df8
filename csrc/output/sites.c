#include "output/sites.h"

#include <string.h>

#include "output/records.h"
#include "output/unlisted.h"

/* Safe sites leave room for dangerous ones. Past either limit, sites of one kind share a slot. */
#define MAX_SAFE_SITES 1024
#define MAX_OWN_SITES 1280
#define MAX_SITES (MAX_OWN_SITES + 64)

/* Up to this count every fork is written; above it, only when the count has grown by an eighth. */
#define EXACT_COUNT 64

static struct fg_site sites[MAX_SITES] FG_WRITTEN_AT_FORK(3);
static size_t site_count, retired_count;
static bool needs_flush FG_WRITTEN_AT_FORK(2);

static struct fg_site *find(uint64_t key)
{
    for (struct fg_site *site = sites + retired_count; site < sites + site_count; site++) {
        if (site->key == key)
            return site;
    }
    return NULL;
}

struct fg_site *fg_site_for(uint64_t key, uint64_t kind, bool is_dangerous, bool *is_shared)
{
    struct fg_site *site = find(key);
    *is_shared = !site && site_count >= (is_dangerous ? MAX_OWN_SITES : MAX_SAFE_SITES);
    if (*is_shared)
        site = find(key = kind);
    if (site)
        return site;
    if (site_count == MAX_SITES) /* Not expected: there are fewer than 64 kinds. */
        return &sites[MAX_SITES - 1];
    sites[site_count] = (struct fg_site){.key = key, .is_dangerous = is_dangerous};
    return &sites[site_count++];
}

int fg_site_number(const struct fg_site *site)
{
    return (int)(site - sites) + 1;
}

const struct fg_site *fg_site_numbered(int number)
{
    return number > 0 && (size_t)number <= site_count ? &sites[number - 1] : NULL;
}

static size_t kept_size(const struct fg_site_details *details, size_t record_length)
{
    return sizeof *details + record_length + strlen(details->traceback) + 1;
}

void fg_site_describe(struct fg_site *site, const struct fg_site_details *details,
                      const struct fg_text *record)
{
    /* Kept for events() and for failed forks, and to be written again if the file is deleted. */
    struct fg_site_details *copy = fg_map(kept_size(details, record->length));
    if (!copy)
        return;
    *copy = *details;
    site->record_length = record->length;
    site->record = memcpy(copy + 1, record->data, record->length);
    copy->traceback =
        memcpy((char *)(copy + 1) + record->length, details->traceback, strlen(details->traceback));
    site->details = copy;
}

static const struct fg_text *count_record(const struct fg_site *site, bool is_exact)
{
    struct fg_text *json = fg_record_begin("count");
    fg_json_number(json, "site", fg_site_number(site));
    fg_json_number(json, "count", site->count);
    fg_json_bool(json, "exact", is_exact);
    fg_record_end(json);
    return json;
}

static bool is_in_file(const struct fg_site *site)
{
    return site->is_unlisted || site->file_number == fg_records_file_number();
}

static void write_site(struct fg_site *site, bool is_exact)
{
    if (site->is_unlisted) {
        if (fg_unlisted_add(site->count - site->written_count))
            site->written_count = site->count;
        site->written_is_exact = is_exact;
        return;
    }
    /* The second round is for when the first one finds that the file was deleted. */
    for (int round = 0; round < 2 && site->record; round++) {
        if (!is_in_file(site)) {
            if (!fg_records_append(site->record, site->record_length))
                return;
            site->file_number = fg_records_file_number();
            site->written_count = 1;
            site->written_is_exact = true;
        }
        if (site->written_count == site->count && site->written_is_exact == is_exact)
            return;
        const struct fg_text *line = count_record(site, is_exact);
        if (fg_records_append(line->data, line->length) && is_in_file(site)) {
            site->written_count = site->count;
            site->written_is_exact = is_exact;
            return;
        }
    }
}

static bool is_up_to_date(const struct fg_site *site)
{
    return is_in_file(site) && site->written_count == site->count && site->written_is_exact;
}

void fg_site_count(struct fg_site *site)
{
    site->count++;
    if (site->count <= EXACT_COUNT || site->written_is_exact ||
        site->count >= site->written_count + site->written_count / 8)
        write_site(site, site->count <= EXACT_COUNT);
    if (!is_up_to_date(site))
        needs_flush = true;
}

FG_RUN_BY_CHILD bool fg_sites_need_flush(void)
{
    return needs_flush;
}

void fg_sites_flush(void)
{
    bool is_danger_lost = false;
    for (struct fg_site *site = sites + retired_count; site < sites + site_count; site++) {
        if (!is_up_to_date(site))
            write_site(site, true);
        is_danger_lost |= site->is_dangerous && !is_in_file(site);
    }
    needs_flush = is_danger_lost;
    fg_records_mark_loss(is_danger_lost);
}

void fg_sites_reset(void)
{
    site_count = retired_count = 0;
    needs_flush = false;
}

void fg_sites_move_to_new_file(void)
{
    fg_records_restart();
    /* Old sites are kept for events(), unless they would leave too little room for new ones. */
    if (site_count > MAX_SAFE_SITES / 2) {
        for (const struct fg_site *site = sites; site < sites + site_count; site++)
            if (site->details)
                syscall(SYS_munmap, site->details, kept_size(site->details, site->record_length));
        site_count = 0;
    }
    retired_count = site_count;
}

size_t fg_sites_export(int only_site, char *into, size_t size)
{
    struct fg_text text = fg_text_over(into, size);
    size_t needed = 1;
    for (const struct fg_site *site = sites; site < sites + site_count; site++) {
        if (!site->record || (only_site && only_site != fg_site_number(site)))
            continue;
        const struct fg_text *count = count_record(site, true);
        fg_text_add_bytes(&text, site->record, site->record_length);
        fg_text_add_bytes(&text, count->data, count->length);
        needed += site->record_length + count->length;
    }
    return needed;
}
