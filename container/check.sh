#!/usr/bin/env bash
# Runs both levels in an image, on a cohort that the image simulates. The container has no network,
# a user id with no passwd entry, and nowhere to write but its output directory.
#
#   container/check.sh IMAGE [options for bids_xai]
#
# ENGINE is docker (the default), podman or buildah. The outputs are left in WORK.
set -euo pipefail

image=${1:?usage: container/check.sh IMAGE [options for bids_xai]}
shift
engine=${ENGINE:-docker}
work=$(realpath "${WORK:-$(mktemp -d)}")
user=54321:54321
mkdir -p "$work"
mkdir -m 777 "$work"/{simulated,published,trained,applied}

if [[ $engine == buildah ]]; then
    container=$(buildah from --pull-never "$image")
    trap 'buildah rm "$container" >/dev/null' EXIT
    mkdir "$work/empty"
fi

# inside [container options] -- PROGRAM [arguments]
inside() {
    local options=(--user "$user")
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    if [[ $engine == buildah ]]; then
        # buildah has no --read-only. This user may write only to the temporary directories: cover them.
        options+=(--volume "$work/empty:/tmp:ro" --volume "$work/empty:/var/tmp:ro")
        unshare --net buildah run "${options[@]}" "$container" "$@"
    else
        "$engine" run --rm --read-only --network none "${options[@]}" --entrypoint "$2" \
            "$image" "${@:3}"
    fi
}

expect() {
    grep --quiet "$1" "$2" || { echo "FAILED: $2 lacks '$1'" >&2 && exit 1; }
}

data=(--volume "$work/simulated/bids:/data:ro")
trained=(--volume "$work/trained:/out")

inside -- /run.py --version
inside -- sh -c 'ls "$BIDS_XAI_HOME"/prepared/*.zip'
inside --volume "$work/simulated:/out" -- python -c "
from pathlib import Path
from bids_xai.simulate.cohort import simulate_cohort
simulate_cohort(Path('/out/bids'), ['T1w'], participant_count=20, seed=0, workers=2)"
person=$(awk 'NR == 2 { print $1 }' "$work/simulated/bids/participants.tsv")

# With no option, the baked-in published model scores and explains.
inside "${data[@]}" --volume "$work/published:/out" -- \
    /run.py /data /out participant --participant-label "$person"
expect '"Score"' "$work/published/$person/anat/${person}_model-qiu2022_prediction.json"
expect Hippocampus "$work/published/$person/anat/${person}_model-qiu2022_desc-swap_regions.tsv"
expect Hippocampus "$work/published/$person/anat/${person}_model-qiu2022_desc-refinedswap_regions.tsv"

inside "${data[@]}" "${trained[@]}" -- /run.py /data /out group --quality-scans 1 "$@"
expect '"auc"' "$work/trained/group/model-alexnet2dc_metrics.json"
expect MNI152NLin2009cAsym "$work/trained/models/alexnet2dc/model.json"
expect '</html>' "$work/trained/group.html"

inside "${data[@]}" "${trained[@]}" -- \
    /run.py /data /out participant --participant-label "$person" "$@"
results=$person/anat/${person}_model-alexnet2dc
expect Hippocampus "$work/trained/${results}_desc-swap_regions.tsv"
expect '</html>' "$work/trained/$person.html"

# The model alone, mounted, gives the same score from the raw scan.
inside "${data[@]}" --volume "$work/applied:/out" --volume "$work/trained/models:/models:ro" \
    --env BIDS_XAI_MODEL=/models -- /run.py /data /out participant --participant-label "$person" "$@"
score=$(grep '"ProbabilityAD"' "$work/trained/${results}_prediction.json")
expect "$score" "$work/applied/${results}_prediction.json"

echo "$image ran both levels. The outputs are in $work."
