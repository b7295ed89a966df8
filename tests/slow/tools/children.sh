trap 'echo trapped USR1' USR1
kill -USR1 $$
seq 1000 | sort -rn | head -n 1
diff <(echo one) <(echo two)
echo "diff: $? $(echo "nested $(echo twice)")"
coproc cat
echo 'through a coprocess' >&"${COPROC[1]}"
read -r line <&"${COPROC[0]}"
echo "$line"
(exit 7) &
wait $!
echo "background: $?"
yes | true
echo "broken pipe: ${PIPESTATUS[*]}"
ls /proc/self/fd
grep -E '^(Sig(Blk|Ign)|Umask|Threads)' /proc/self/status
no-such-command
exec echo replaced
