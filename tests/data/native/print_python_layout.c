/* Prints each value in the shim's table for this Python, and next to it what the headers say. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_dict.h>
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif

#include "stacks/python/versions.c"

#define COMPARE_CONSTANT(name, truth) printf("%d %d %s\n", (int)(name), (int)(truth), #name)
#define COMPARE(field, truth) COMPARE_CONSTANT(layout->field, truth)

#ifndef Py_GIL_DISABLED
#define Py_GIL_DISABLED 0
#endif

static void compare_frames(const struct fg_python_layout *layout)
{
#if PY_MINOR_VERSION < 11
    COMPARE(thread_frame, offsetof(PyThreadState, frame));
    COMPARE(frame_previous, offsetof(PyFrameObject, f_back));
    COMPARE(frame_code, offsetof(PyFrameObject, f_code));
    COMPARE(frame_instruction, offsetof(PyFrameObject, f_lasti));
    COMPARE(frame_globals, offsetof(PyFrameObject, f_globals));
#else
    COMPARE(frame_previous, offsetof(_PyInterpreterFrame, previous));
    COMPARE(frame_globals, offsetof(_PyInterpreterFrame, f_globals));
    COMPARE(frame_owner, offsetof(_PyInterpreterFrame, owner));
    COMPARE(code_instructions, offsetof(PyCodeObject, co_code_adaptive));
#if PY_MINOR_VERSION < 13
    COMPARE(thread_frame, offsetof(PyThreadState, cframe));
    COMPARE(cframe_frame, offsetof(_PyCFrame, current_frame));
    COMPARE(frame_code, offsetof(_PyInterpreterFrame, f_code));
    COMPARE(frame_instruction, offsetof(_PyInterpreterFrame, prev_instr));
#else
    COMPARE(thread_frame, offsetof(PyThreadState, current_frame));
    COMPARE(frame_code, offsetof(_PyInterpreterFrame, f_executable));
    COMPARE(frame_instruction, offsetof(_PyInterpreterFrame, instr_ptr));
#endif
#endif
#if PY_MINOR_VERSION >= 14 && Py_GIL_DISABLED
    COMPARE(frame_copy_index, offsetof(_PyInterpreterFrame, tlbc_index));
    COMPARE(code_copies, offsetof(PyCodeObject, co_tlbc));
#endif
}

/* Before 3.11 no installed header describes a dict's keys. */
static void compare_dicts(void)
{
    COMPARE_CONSTANT(FG_PY_DICT_KEYS, offsetof(PyDictObject, ma_keys) - sizeof(PyObject));
    COMPARE_CONSTANT(FG_PY_DICT_VALUES, offsetof(PyDictObject, ma_values) - sizeof(PyObject));
#if PY_MINOR_VERSION >= 11
#define COMPARE_KEYS(ours, theirs)                                                                 \
    COMPARE_CONSTANT(offsetof(struct fg_python_keys, ours), offsetof(PyDictKeysObject, theirs))
    COMPARE_KEYS(log2_index_bytes, dk_log2_index_bytes);
    COMPARE_KEYS(kind, dk_kind);
    COMPARE_KEYS(count, dk_nentries);
    COMPARE_KEYS(indices, dk_indices);
    COMPARE_CONSTANT(FG_PY_KEYS_WITH_HASHES, DICT_KEYS_GENERAL);
#endif
}

int main(void)
{
    const struct fg_python_layout *layout = fg_python_layout_of(PY_MINOR_VERSION, Py_GIL_DISABLED);
    COMPARE(object_size, sizeof(PyObject));
    COMPARE(thread_id, offsetof(PyThreadState, thread_id));
    COMPARE_CONSTANT(FG_PY_THREAD_NEXT, offsetof(PyThreadState, next));
    COMPARE_CONSTANT(FG_PY_CODE_IS_NESTED, CO_NESTED);
    compare_frames(layout);
    compare_dicts();
    COMPARE(code_file, offsetof(PyCodeObject, co_filename));
    COMPARE(code_name, offsetof(PyCodeObject, co_name));
    COMPARE(code_flags, offsetof(PyCodeObject, co_flags));
    COMPARE(code_first_line, offsetof(PyCodeObject, co_firstlineno));
#if PY_MINOR_VERSION < 10
    COMPARE(code_lines, offsetof(PyCodeObject, co_lnotab));
#else
    COMPARE(code_lines, offsetof(PyCodeObject, co_linetable));
#endif
    COMPARE(ascii_size, sizeof(PyASCIIObject));
    COMPARE(unicode_size, sizeof(PyCompactUnicodeObject));

    PyASCIIObject string = {.state.kind = 1};
    uint32_t state;
    memcpy(&state, &string.state, sizeof state);
    COMPARE(unicode_kind_shift, __builtin_ctz(state));
    puts(fg_python_fork_exec_parameters(PY_MINOR_VERSION));
    return 0;
}
