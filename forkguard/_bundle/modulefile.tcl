#%Module4.6
module-whatis "Guards every later command. Each batch job is a run of its own."
source-sh bash [file dirname [file normalize $ModulesCurrentModulefile]]/../libexec/module.sh
prepend-path PATH [file dirname [file dirname [file normalize $ModulesCurrentModulefile]]]/bin
