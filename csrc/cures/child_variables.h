/* Turns a runtime's threads off in the child alone, where a variable can: see "child_variable" in
 * forkguard/catalogue/runtimes/model.py. */
#pragma once

/* Call in the child of an armed fork, under --mode fix. */
void fg_child_variables_apply(void);
