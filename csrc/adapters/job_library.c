#include "adapters/job_library.h"

#include "base/process.h"
#include "base/settings.h"
#include "output/records.h"

static bool has_job_library;

bool fg_job_library_note_loaded(const char *path)
{
    const char *name = fg_basename(path);
    const bool is_framework =
        fg_starts_with(name, "libtorch_python") || fg_starts_with(name, "libtensorflow");
    const bool is_mpi = fg_starts_with(name, "libmpi.so") || fg_starts_with(name, "libmpi_") ||
                        fg_starts_with(name, "libmpich");
    if (!(is_mpi || is_framework) || has_job_library)
        return is_framework;
    has_job_library = true;
    if (fg_settings.is_enabled && fg_process.place.rank >= 0) {
        struct fg_text *json = fg_record_begin("library");
        fg_json_string(json, "name", name);
        fg_record_commit(json);
    }
    return is_framework;
}

bool fg_has_job_library(void)
{
    return has_job_library;
}
