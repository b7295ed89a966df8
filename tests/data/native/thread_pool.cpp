// A library that forkguard has never heard of, with one worker thread that serves requests.
// -DSTOPS_AT_FORK gives it a fork handler that ends the thread, so that it works in a child.
#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace
{
struct Pool {
    std::mutex mutex;
    std::condition_variable asked, answered;
    int pending = 0;
    bool must_stop = false;
    std::thread worker{[this] { serve(); }};

    void serve()
    {
        std::unique_lock<std::mutex> lock(mutex);
        while (!must_stop) {
            pending = 0;
            answered.notify_all();
            asked.wait(lock);
        }
    }
} *pool;

[[maybe_unused]] void stop()
{
    if (!pool)
        return;
    pool->mutex.lock();
    pool->must_stop = true;
    pool->mutex.unlock();
    pool->asked.notify_all();
    pool->worker.join();
    pool = nullptr;
}
} // namespace

// Returns whether the worker answered in time. 0 seconds is no limit.
extern "C" int pool_request(int seconds)
{
#ifdef STOPS_AT_FORK
    [[maybe_unused]] static int registered = pthread_atfork(stop, nullptr, nullptr);
#endif
    pool = pool ? pool : new Pool;
    std::unique_lock<std::mutex> lock(pool->mutex);
    pool->pending = 1;
    pool->asked.notify_one();
    const auto is_done = [] { return !pool->pending; };
    if (seconds)
        return pool->answered.wait_for(lock, std::chrono::seconds(seconds), is_done);
    pool->answered.wait(lock, is_done);
    return 1;
}
