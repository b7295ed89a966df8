/* Prints what a Python's own headers say, then the shim's table row for that release. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif

#include "python_layout.c"

#define COMPARE(field, truth) printf(#field " %d %d\n", (int)layout->field, (int)(truth))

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
#else
    COMPARE(frame_previous, offsetof(_PyInterpreterFrame, previous));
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

int main(void)
{
    const struct fg_python_layout *layout = fg_python_layout_of(PY_MINOR_VERSION, Py_GIL_DISABLED);
    COMPARE(object_size, sizeof(PyObject));
    COMPARE(thread_id, offsetof(PyThreadState, thread_id));
    printf("thread_next %d %d\n", FG_PY_THREAD_NEXT, (int)offsetof(PyThreadState, next));
    compare_frames(layout);
    COMPARE(code_file, offsetof(PyCodeObject, co_filename));
    COMPARE(code_name, offsetof(PyCodeObject, co_name));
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
    return 0;
}
