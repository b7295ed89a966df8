#include "stalls/calls/requests.h"

#include "output/enter.h"

#define BUCKET_BITS 12
#define PROBES 16

static struct request {
    uint64_t handle;
    struct fg_call call;
} *requests;

/* The handle's bucket, or else the one that it should take: free, or finished, or any. */
static struct request *bucket_of(uint64_t handle)
{
    const size_t first = handle * UINT64_C(0x9e3779b97f4a7c15) >> (64 - BUCKET_BITS);
    struct request *spare = &requests[first];
    for (size_t i = 0; i < PROBES; i++) {
        struct request *request = &requests[(first + i) % (1 << BUCKET_BITS)];
        if (request->handle == handle || !request->handle)
            return request;
        if (spare->call.state == FG_ENQUEUED)
            spare = request;
    }
    return spare;
}

void fg_request_keep(uint64_t handle, const struct fg_call *call)
{
    if (!requests) {
        FG_SCOPED const struct fg_held held = fg_enter();
        requests = requests ?: fg_map(sizeof *requests << BUCKET_BITS);
    }
    if (requests)
        *bucket_of(handle) = (struct request){handle, *call};
}

const struct fg_call *fg_request_find(uint64_t handle)
{
    const struct request *request = requests && handle ? bucket_of(handle) : NULL;
    return request && request->handle == handle ? &request->call : NULL;
}

bool fg_request_finish(uint64_t handle, bool has_failed)
{
    struct fg_call *call = (struct fg_call *)fg_request_find(handle);
    if (!call || call->state != FG_ENQUEUED)
        return false;
    call->state = FG_DONE;
    fg_log_finish(call->ticket, has_failed);
    return true;
}
