whatis("Guards every later command. Each batch job is a run of its own.")
local bundle = myFileName():match("(.*)/modulefiles/")
source_sh("bash", pathJoin(bundle, "libexec/module.sh"))
prepend_path("PATH", pathJoin(bundle, "bin"))
