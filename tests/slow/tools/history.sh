export GIT_AUTHOR_DATE='2020-01-01T00:00Z' GIT_COMMITTER_DATE='2020-01-01T00:00Z'
git init -q -b main origin
cd origin
git config user.name test
git config user.email test@example.invalid
printf '#!/bin/sh\necho the hook ran\n' >.git/hooks/pre-commit
chmod +x .git/hooks/pre-commit
for name in one two three; do
    echo $name >$name
    git add $name
    git commit -qm $name 2>&1
done
git rebase -q --exec true HEAD~2
git gc -q
git clone -q --no-local . ../clone
git -C ../clone fsck
git -C ../clone log --stat
