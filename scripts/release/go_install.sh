#!/usr/bin/env bash
# Checks both ways of `go install` on the last commit: from a clone, and of the module at a version through a local git URL.
# Each binary must know its version, and serve from another folder once its source is gone.
#
#   scripts/release/go_install.sh
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

module=$(go list -m) version=v0.999.0 source=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

git init --quiet "$scratch/clone"
git -C "$scratch/clone" pull --quiet --no-tags "$source" HEAD
git -C "$scratch/clone" tag --no-sign $version

# With -trimpath the two builds share what they compile. A clone's version comes from -buildvcs, which the host may have turned off.
GOFLAGS="$(go env GOFLAGS) -trimpath -modcacherw -buildvcs=auto"
export GOFLAGS
GOBIN=$scratch/from-clone go -C "$scratch/clone" install ./cmd/shunt

# The made-up version stays out of the real module cache, which only supplies the dependencies.
cd "$scratch"
GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)" GOMODCACHE=$scratch/modules GOPRIVATE=$module \
	GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$scratch/clone.insteadOf" GIT_CONFIG_VALUE_0="https://$module" \
	GOBIN=$scratch/at-version go install "$module/cmd/shunt@$version" 2>&1 | sed '/^go: downloading/d'

rm -rf clone modules
for way in from-clone at-version; do
	echo "== go install, $way"
	"$source/scripts/release/serve_once.sh" $version "$source/models/testdata/olmoe" "$scratch/$way/shunt"
done
