# shellcheck shell=bash
# Unpacks Debian's packages for the guest. They are never installed: installing opensm would start a
# second subnet manager on a machine that has a real fabric.

# unpack_ours DIRECTORY PACKAGE...: packages of this machine's release.
unpack_ours() {
    local package
    (cd "$1" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${@:2}")
    for package in "$1"/*.deb; do dpkg-deb -x "$package" "$1" && rm "$package"; done
}

# unpack_foreign DIRECTORY SUITE PACKAGE...: packages of another release or its backports, with all that
# they depend on. They come from the mirror that this machine uses.
unpack_foreign() {
    local mirror suite=${2%-backports} sources=() key=/usr/share/keyrings/debian-archive-keyring.gpg
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed 1q)
    sources=("deb [signed-by=$key] $mirror $suite main")
    [[ $2 == "$suite" ]] || sources+=("deb [signed-by=$key] $mirror $2 main")
    mmdebstrap --quiet --mode=chrootless --variant=extract --skip=check/chrootless \
        --aptopt="APT::Default-Release \"$2\"" --include="$(IFS=,; echo "${*:3}")" "$suite" "$1" "${sources[@]}"
}
