#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks of docs/performance.md, PyTorch's side included.
#
#   scripts/gpu.sh build DIR [quick]     builds the binaries, or those of the quick gate; needs Go and no GPU
#   scripts/gpu.sh run DIR [PART ...]    runs them; needs an 80 GB card, PyTorch and transformers, and no Go
#   scripts/gpu.sh run DIR quick         in four minutes, the headline speeds and a little of every test: see quick_gate.sh
#
# A part is a function part_NAME in the folder gpu, where each file begins with what its parts need. Each is sized to end within
# ten minutes. Without parts it runs all but "quick". Scratch files go to $SCRATCH (/dev/shm).
set -uo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd) || exit
topics=(correctness kernels models decoding serving small_card ranks)
parts=()
source "$scripts/gpu/common.sh"
for topic in "${topics[@]}"; do
	source "$scripts/gpu/$topic.sh"
	mapfile -t -O ${#parts[@]} parts < <(sed -nE '/^part_quick\(/d; s/^part_(\w+)\(.*/\1/p' "$scripts/gpu/$topic.sh")
done

packages=(cpu cuda models engine engine/internal/runner ep ep/paced ep/peer ep/internal/wire internal/bench)
if (($# < 2)) || [[ $1 != build && $1 != run ]]; then
	echo "usage: $0 build DIR [quick] | run DIR [quick ${parts[*]}]" >&2
	exit 2
fi
mkdir -p "$2" && bin=$(cd "$2" && pwd) && cd "$scripts/.." || exit

if [[ $1 == build ]]; then
	[[ ${3-} != quick ]] || packages=(cuda ep models)
	go build -trimpath -ldflags=-s -o "$bin/shunt" ./cmd/shunt || exit
	for package in "${packages[@]}"; do
		go test -c -trimpath -ldflags=-s -o "$bin/${package##*/}.test" "./$package" || exit
	done
	exit
fi

export SHUNT_REQUIRE_GPU=1 SHUNT_DEVICE=cuda SHUNT_LOG_LEVEL=warn PYTHONUNBUFFERED=1
scratch=$(mktemp -d "${SCRATCH:-/dev/shm}/shunt.XXXXXX") || exit
trap 'rm -rf "$scratch"' EXIT

shift 2
(($#)) || set -- "${parts[@]}"
for part; do
	declare -F "part_$part" >/dev/null || { echo "unknown part '$part'; the parts are: quick ${parts[*]}" >&2 && exit 2; }
done
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
status=0
for part; do
	echo "== $part (at $SECONDS s)"
	# A failure ends its part, with any server that it started, and no other.
	(
		set -e
		trap '[[ -z ${server-} ]] || kill "$server" 2>/dev/null || true' EXIT
		"part_$part"
	)
	(($? == 0)) || { echo "== $part FAILED" && status=1; }
done
exit $status
