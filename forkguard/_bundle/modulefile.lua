whatis("Guards every later command. Each batch job is a run of its own.")
local bundle = myFileName():match("(.*)/modulefiles/")
source_sh("bash", pathJoin(bundle, "libexec/module.sh"))
prepend_path("PATH", pathJoin(bundle, "bin"))
append_path("LD_PRELOAD", pathJoin(bundle, "lib/forkguard/libforkguard.so"))
if mode() == "load" and os.getenv("FORKGUARD_MODULE_SAYS") then
    LmodMessage(os.getenv("FORKGUARD_MODULE_SAYS"))
end
