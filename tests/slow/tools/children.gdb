break main
run
print count
print (int)strlen("ab")
continue
print $_exitcode
