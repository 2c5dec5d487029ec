#!/bin/bash
# Runs in the guest, beside the package: installs it by the README, uses the service, and removes it by the manual.
set -euo pipefail
trap 'echo "failed at line $LINENO"; journalctl --no-pager -n 25 -o cat -u "cordon*" -u polkit' ERR
chmod -R a+rX /job
unit=cordon@tester

# Runs, as the user, the block of commands in the page $1 that begins with $2.
follow() {
    awk -v first="$2" '/^```/ { on = 0 } index($0, first) == 1 && last ~ /^```/ { on = 1 } on; { last = $0 }' "$1" >steps
    [ -s steps ]
    runuser -l tester -c 'cd /job && yes | bash -e steps'
}

# Calls the tool $1 with the arguments $2 over TLS, and requires the jq expression $3 to hold of its result.
expect() {
    local meta='{"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {},
        "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "0"}}' result
    result=$(request /mcp -H "Authorization: Bearer $token" -H 'Accept: application/json, text/event-stream' \
        -H 'MCP-Protocol-Version: 2026-07-28' -H 'Mcp-Method: tools/call' -H "Mcp-Name: $1" --json \
        "{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"tools/call\", \"params\": {\"name\": \"$1\", \"arguments\": $2, \"_meta\": $meta}}" |
        sed -n 's/^\(data: *\)\?{/{/p')
    jq -e ".result.structuredContent | $3" <<<"$result" >/dev/null || { echo "$1 $2 gave $result"; return 1; }
}
request() { curl -sS --cacert /home/tester/.config/cordon/tls/ca.pem "https://vm.example.com:8911$1" "${@:2}"; }
property() { systemctl show --value -p "$1" "${2:-$unit}"; }
eventually() { for _ in $(seq 300); do "$@" && return; sleep 0.2; done; return 1; }
is_new() { [ "$(property ActiveState)" = active ] && [ "$(property MainPID)" != "$1" ]; }
none_match() { ! pgrep -f "$1" >/dev/null; }
refuses() { ! "$@" 2>/dev/null; }

echo "-- what an Arch machine has already"
echo '127.0.0.1 vm.example.com guest localhost' >/etc/hosts
echo 'tester ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester
mkdir -p /etc/pacman.d/hooks /var/lib/pacman
printf '[options]\nSigLevel = Never\n[stand-in]\nServer = file:///job/repository\n' >/etc/pacman.conf
cat >/etc/pacman.d/hooks/systemd.hook <<'HOOK'
[Trigger]
Type = Path
Operation = Install
Operation = Remove
Target = usr/lib/systemd/system/*
[Action]
When = PostTransaction
Exec = /bin/sh -c 'systemd-sysusers && systemd-tmpfiles --create --prefix=/run/cordon && systemctl daemon-reload'
HOOK
pacman -Sy --noconfirm glibc libgcc >/dev/null
printf '[Service]\nExecStart=/bin/sh -c "echo nginx-is-up; exec sleep infinity"\n' | tee /etc/systemd/system/{nginx,other}.service >/dev/null
systemctl start nginx other

echo "-- the README's commands"
follow README.md 'sudo pacman -U' | tee said
token=$(grep -oP '^Token: +\K\S+' said)
grep -q "sudo systemctl enable --now $unit" said
pacman -Qkk cordon
pacman -Ql cordon | grep -c -e man1/cordon-run.1.gz -e completions/cordon -e _cordon -e cordon.fish | grep -qx 4
[ "$(request /healthz)" = ok ]

echo "-- tools over TLS"
expect status '{}' '.layers == ["namespaces", "landlock", "seccomp", "cgroup"]'
expect file_write '{"path": "app/note", "content": "written"}' '.bytes == 7'
expect exec '{"script": "cat note; ulimit -n > made", "cwd": "app"}' '.stdout == "written"'
grep -qx 1024 /home/tester/Work/app/made
expect exec '{"script": "rm note; touch ~/.cache/pip/x", "cwd": "app", "review": true}' '.changes[0].kind == "deleted"'
expect ps '{}' '.processes | any(.command == "sleep infinity" and .user == "root")'
expect svc_status '{"name": "nginx"}' '.active_state == "active" and .main_pid > 0'
expect svc_status '{"name": "nonesuch"}' '.error.code == "not_found"'
expect tail_log '{"unit": "nginx"}' '.content | contains("nginx-is-up")'
expect tail_log '{"path": "/var/log/pacman.log"}' '.content | contains("installed cordon")'

echo "-- the memory limit holds, and the service lives on"
pid=$(property MainPID)
install -D -m644 /dev/stdin /home/tester/.config/cordon/profiles/command.toml <<<$'extends = "command"\nlimits.memory = "32M"'
systemctl reload $unit
expect exec '{"script": "head -c 128M /dev/zero | tail"}' '.state == "out_of_memory"'
expect exec '{"script": "head -c 1M /dev/zero | tail >/dev/null"}' '.exit_code == 0'
[ "$(property MainPID)" = "$pid" ]

echo "-- a killed service leaves nothing, and starts again"
expect exec '{"script": "setsid sleep 987 & sleep 987", "wait": 0}' '.state == "running"'
eventually pgrep -fx 'sleep 987' >/dev/null
expect ps '{}' '.processes | any(.command == "[sleep]") and all(.command | contains("987") | not)'
kill -KILL "$pid"
eventually none_match 'sleep 987'
eventually is_new "$pid"
expect job_list '{}' '.jobs[0].state == "interrupted"'

echo "-- the manual's upgrade lets a job finish"
pid=$(property MainPID)
expect exec '{"script": "sleep 20; touch finished", "cwd": "app", "wait": 0}' '.state == "running"'
expect exec '{"script": "until test -e finished; do sleep 1; done; sleep 3", "cwd": "app", "wait": 0, "detach": true}' '.state == "running"'
follow install.md 'sudo pacman -U' >/dev/null
[ -e /home/tester/Work/app/finished ]
eventually is_new "$pid"
expect job_list '{}' '.jobs[:2] | all(.exit_code == 0 and .state == "exited")'

echo "-- a restart of the service ends a detached job"
expect exec '{"script": "sleep 987", "wait": 0, "detach": true}' '.sandbox.enforced | index("cgroup")'
systemctl restart $unit
none_match 'sleep 987'
expect job_list '{}' '.jobs[0].state | IN("interrupted", "killed")'

echo "-- units and packages, only as root has listed them"
expect svc '{"name": "nginx", "action": "restart"}' '.error.code == "not_allowed"'
follow install.md 'echo nginx' >/dev/null
pid=$(property MainPID nginx) other=$(property MainPID other)
expect svc '{"name": "nginx", "action": "restart"}' '.exit_code == 0 and .stdout == "nginx.service is active\n"'
[ "$(property MainPID nginx)" != "$pid" ]
expect svc '{"name": "other", "action": "restart"}' '.error.code == "not_allowed"'
printf ' listed+1 # mine\r\n' >>/etc/cordon/allowed-packages
expect pkg_install '{"packages": ["listed+1"]}' '.exit_code == 0 and (.stdout | contains("installing listed+1"))'
expect pkg_install '{"packages": ["unlisted"]}' '.error.code == "not_allowed"'

echo "-- the root units check for themselves, and polkit allows nothing else"
ask() { runuser -u tester -g tester -G cordon -- systemctl --no-ask-password "$@"; }
refuses runuser -u tester -- systemctl --no-ask-password start cordon-svc@stop:nginx.service
ask start cordon-svc@stop:nginx.service
refuses ask start cordon-svc@restart:other.service
grep -q 'other.service is not listed' /run/cordon/cordon-svc@restart:other.service.log
refuses ask start cordon-svc@mask:nginx.service
refuses ask start cordon-pkg@unlisted.service
refuses ask restart other
chmod g+w /etc/cordon/allowed-units
refuses ask start cordon-svc@start:nginx.service
[ "$(property MainPID other) $(property ActiveState nginx)" = "$other inactive" ]
[ "$(ls /usr/share/stand-in)" = $'glibc\nlibgcc\nlisted+1' ]

echo "-- removal"
pacman -Qlq cordon | grep -v '/$' >files
follow install.md 'sudo systemctl disable' >/dev/null
none_match /usr/bin/cordon
while read -r file; do [ ! -e "$file" ]; done <files
[ -z "$(find /etc/systemd /sys/fs/cgroup -name 'cordon@*')" ]
