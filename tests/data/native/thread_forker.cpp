// A Python extension that forks from a C++ thread while the GIL is released.
#include <pybind11/pybind11.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

static int fork_on_new_thread()
{
    int failure = 0;
    std::thread([&failure] {
        const pid_t child = fork();
        if (child == 0)
            _exit(0);
        if (child < 0 || waitpid(child, nullptr, 0) < 0)
            failure = errno;
    }).join();
    return failure;
}

PYBIND11_MODULE(thread_forker, module)
{
    module.def("fork_on_new_thread", &fork_on_new_thread,
               pybind11::call_guard<pybind11::gil_scoped_release>());
}
