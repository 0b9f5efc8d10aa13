#!/usr/bin/env bash
# Builds the slim image and runs both levels in it, with no Docker engine and no image registry.
# Needs root, micromamba, and Debian's buildah and debootstrap. TEMPLATEFLOW_HOME and BIDS_XAI_HOME
# spare the downloads if they are set.
#
#   container/buildah.sh [options for buildah build]
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")

export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs
python_version=$(<"$root/.python-version")
base=localhost/bids_xai-base:python$python_version
image=localhost/bids_xai:slim

if ! buildah inspect --type image "$base" &>/dev/null; then
    container=$(buildah from scratch)
    directory=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates trixie "$directory" >/dev/null
    rm "$directory"/var/cache/apt/archives/*.deb
    # Debian 13 has an older Python, so conda-forge's goes where the official image has its own.
    rm -r "${directory:?}/usr/local"
    micromamba create --quiet --yes --always-copy --override-channels --channel conda-forge \
        --prefix "$directory/usr/local" --relocate-prefix /usr/local "python=$python_version"
    buildah commit --quiet --rm "$container" "$base"
fi

if [[ -n ${TEMPLATEFLOW_HOME:-} ]]; then
    set -- --build-context "templateflow=$TEMPLATEFLOW_HOME" "$@"
fi
if [[ -n ${BIDS_XAI_HOME:-} ]]; then
    set -- --build-context "downloads=$BIDS_XAI_HOME" "$@"
fi
buildah build --pull-never --target slim --build-arg "BASE_IMAGE=$base" --tag "$image" "$@" "$root"
ENGINE=buildah "$root/container/check.sh" "$image"
