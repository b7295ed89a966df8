#%Module4.6
module-whatis "Guards every later command. Each batch job is a run of its own."
set bundle [file dirname [file dirname [file normalize $ModulesCurrentModulefile]]]
source-sh bash $bundle/libexec/module.sh
prepend-path PATH $bundle/bin
append-path LD_PRELOAD $bundle/lib/forkguard/libforkguard.so
if {[module-info mode load] && [info exists env(FORKGUARD_MODULE_SAYS)]} {
    puts stderr $env(FORKGUARD_MODULE_SAYS)
}
