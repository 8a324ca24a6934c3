# shellcheck shell=sh
# Part of both packages' scripts. A running service takes its table over from the old one.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart rdmaresolve.service || true
fi
