# shellcheck shell=bash
# Sourced by each experiment's script, after it has set $name. Run folders go to runs/NAME, or to --out DIR, and
# figures to figures/NAME, or to --figures DIR. All other flags go to `sd3-benchmark run`, and win over the script's.
set -euo pipefail

# shellcheck disable=SC2034
paper_envs=({Ant,HalfCheetah,Hopper,Humanoid,Swimmer,Walker2d}-v4 {BipedalWalker,LunarLanderContinuous}-v3)
out=runs/${name:?} figures=figures/$name dry_run=false extra=()
while (($#)); do
    case $1 in
    --out) out=${2:?--out needs a folder} && shift ;;
    --out=*) out=${1#*=} ;;
    --figures) figures=${2:?--figures needs a folder} && shift ;;
    --figures=*) figures=${1#*=} ;;
    --dry-run | --dry_run | -h | --help) dry_run=true extra+=("$1") ;;
    *) extra+=("$1") ;;
    esac
    shift
done

# The value that the user gave last for a flag, or else the default.
given() {
    local value=$2 words=() word i
    for word in ${extra[@]+"${extra[@]}"}; do words+=("${word//_/-}"); done
    for ((i = 0; i < ${#words[@]}; i++)); do
        case ${words[i]} in
        "$1") value=${extra[i + 1]:-} ;;
        "$1"=*) value=${extra[i]#*=} ;;
        esac
    done
    echo "$value"
}
train() { sd3-benchmark run --out "$out" "$@" ${extra[@]+"${extra[@]}"}; }
analyse() { $dry_run || sd3-benchmark "$1" --out "$figures" "${@:2}"; }
