# shellcheck shell=sh
# Part of both packages' scripts. It does not run for an upgrade.
if grep -qs '^[^#]*librdmaresolve' /etc/ld.so.preload; then
    echo "rdmaresolve: /etc/ld.so.preload names the library. Remove that entry, or every command will print an error." >&2
fi
if [ -d /run/systemd/system ]; then
    systemctl disable --now rdmaresolve.service rdmaresolve-map.timer || true
fi
