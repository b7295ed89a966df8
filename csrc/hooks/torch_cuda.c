#include "hooks/torch_cuda.h"

#include "adapters/cuda.h"
#include "base/lock.h"
#include "loader/dynamic.h"
#include "stacks/python/methods.h"
#include "stacks/python/objects.h"
#include "stacks/python/stack.h"

static void *(*real_is_in_bad_fork)(void *module, void *unused);
static void *python_true;

/* torch also asks in order to skip CUDA quietly, as when it seeds a worker. */
static bool is_starting_cuda(void)
{
    FG_SCOPED const struct fg_held held = fg_lock();
    return fg_python_is_in("_lazy_init");
}

static void *is_in_bad_fork(void *module, void *unused)
{
    void *answer = real_is_in_bad_fork(module, unused);
    if (answer == python_true && is_starting_cuda())
        fg_cuda_note_refusal();
    return answer;
}

/* torch copies its method table as it starts, so the entry is found through the function object. */
static struct fg_method *find_method(void)
{
    static void *(*modules)(void), *(*dictionary_of)(void *module);
    static void *(*item_of)(void *dictionary, const char *key);
    static uintptr_t module_type, function_type;
    if (!modules) {
        modules = (void *)fg_lookup("PyImport_GetModuleDict", false);
        dictionary_of = (void *)fg_lookup("PyModule_GetDict", false);
        item_of = (void *)fg_lookup("PyDict_GetItemString", false);
        module_type = fg_lookup("PyModule_Type", false);
        function_type = fg_lookup("PyCFunction_Type", false);
        python_true = (void *)fg_lookup("_Py_TrueStruct", false);
    }
    char *module = modules && dictionary_of && item_of ? item_of(modules(), "torch._C") : NULL;
    char *function = fg_python_has_type((uintptr_t)module, module_type, true)
                         ? item_of(dictionary_of(module), "_cuda_isInBadFork")
                         : NULL;
    return fg_python_has_type((uintptr_t)function, function_type, true)
               ? *(struct fg_method **)(function + fg_python.layout->object_size)
               : NULL;
}

void fg_torch_cuda_hook(void)
{
    if (real_is_in_bad_fork || !fg_cuda_is_loaded() || !fg_python.layout)
        return;
    struct fg_method *method = find_method();
    if (method && method->flags == FG_METH_NOARGS &&
        method->function != (uintptr_t)is_in_bad_fork) {
        real_is_in_bad_fork = (void *)method->function;
        __atomic_store_n(&method->function, (uintptr_t)is_in_bad_fork, __ATOMIC_RELEASE);
    }
}
