/* Starts forkguard's Python code in a job that ignored or lost our PYTHONPATH, as python -I does.
 */
#pragma once

/* Asks the interpreter to run it at its next chance, if the mode needs it. Do not hold the lock. */
void fg_python_hooks_request(void);
