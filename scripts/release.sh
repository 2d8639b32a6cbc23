#!/usr/bin/env bash
# Builds a release into build/release, and tries it: archives and Debian packages for Linux on amd64 and arm64.
#
#   scripts/release.sh [VERSION]
#
# VERSION is as in v1.2.3 or v1.2.3-rc.1. The default is the commit's tag, or else v0.0.0 with the commit's time and hash.
# It runs on Debian or Ubuntu for amd64, and needs Go, git, micromamba and mmdebstrap. The compilers are installed under
# ${XDG_CACHE_HOME:-~/.cache}/shunt-ci.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
umask 022
export LC_ALL=C TZ=UTC

# The binaries are linked against this glibc, whatever the host has, and so run on it and on any later one.
glibc=2.28
packages=(gcc_impl_linux-64=14 gcc_impl_linux-aarch64=14 "sysroot_linux-64=$glibc" "sysroot_linux-aarch64=$glibc" qemu-execve-aarch64=10.2.2)
declare -A triples=([amd64]=x86_64-conda-linux-gnu [arm64]=aarch64-conda-linux-gnu)
clean_suite=bookworm
# What a user is told to read or to copy. deploy/Dockerfile needs the source, so it is not among them.
documents=(README.md CHANGELOG.md CONTRIBUTING.md docs deploy/{grafana.json,kubernetes,serve.sbatch,shunt.service})
model=$PWD/models/testdata/olmoe
out=$PWD/build/release
tools=${XDG_CACHE_HOME:-$HOME/.cache}/shunt-ci/$(echo "${packages[*]}" | cksum | cut -d' ' -f1)

fail() {
	echo "$0: $1" >&2
	exit "${2:-1}"
}

stage() { echo "== $1 (at $SECONDS s)"; }

default_version() {
	local version
	version=$(git describe --tags --exact-match --match 'v[0-9]*' 2>/dev/null) ||
		version=$(git log -1 --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=v0.0.0-%cd-%h)
	echo "$version$([[ -z $(git status --porcelain) ]] || echo +dirty)"
}

install_tools() {
	[[ -e $tools/installed ]] && return
	rm -rf "$tools"
	micromamba create --yes --prefix "$tools" --override-channels --channel conda-forge "${packages[@]}" >"$scratch/tools.log" 2>&1 ||
		fail "the compilers could not be installed: $(tail -20 "$scratch/tools.log")"
	touch "$tools/installed"
}

# Compiles the binary, and gathers what is shipped with it.
build() {
	local folder=$scratch/$1
	# With conda's own specs, the binary would look for libraries in $tools.
	GOOS=linux GOARCH=$1 CGO_ENABLED=1 CC="'$tools/bin/${triples[$1]}-gcc' -specs=builtin.specs" \
		go build -trimpath -buildvcs=false -o "$folder/shunt" \
		-ldflags "-s -X $module/internal/cli.release=$version -X $module/ep/nccl.builtFor=$nccl" ./cmd/shunt
	scripts/release/notices.sh "$folder/shunt" >"$folder/THIRD_PARTY_NOTICES"
	cp -r --parents LICENSE "${documents[@]}" "$folder"
	mkdir "$folder/completions"
	for shell in bash zsh fish; do
		"$scratch/amd64/shunt" completion $shell >"$folder/completions/shunt.$shell"
	done
}

archive() {
	local name=shunt_${version#v}_linux_$1
	tar --create --directory "$scratch" --transform "s/^$1/$name/" --sort name --owner 0 --group 0 --numeric-owner \
		--mode u=rwX,go=rX --mtime "@$SOURCE_DATE_EPOCH" "$1" | gzip --no-name >"$out/$name.tar.gz"
}

# Fails if a binary needs more than its package declares.
check_needs() {
	local headers newest
	headers=$("$tools/bin/${triples[$1]}-readelf" --wide --dynamic --version-info "$scratch/$1/shunt")
	if grep -E '\((NEEDED|RPATH|RUNPATH)\)' <<<"$headers" | grep -vE '\[(lib(c|m|dl|pthread|resolv)|ld-linux[-a-z0-9]*)\.so\.[0-9]\]' >&2; then
		fail "the $1 binary needs more than glibc"
	fi
	newest=$(grep -oP 'GLIBC_\K[0-9.]+' <<<"$headers" | sort -V | tail -1)
	dpkg --compare-versions "$newest" le $glibc || fail "the $1 binary needs glibc $newest, which is newer than $glibc"
}

package() {
	local from=$scratch/$1 root=$scratch/deb-$1
	local doc=$root/usr/share/doc/shunt
	install -D "$from/shunt" "$root/usr/bin/shunt"
	install -D -m 644 "$from/completions/shunt.bash" "$root/usr/share/bash-completion/completions/shunt"
	install -D -m 644 "$from/completions/shunt.zsh" "$root/usr/share/zsh/vendor-completions/_shunt"
	install -D -m 644 "$from/completions/shunt.fish" "$root/usr/share/fish/vendor_completions.d/shunt.fish"
	mkdir -p "$doc"
	cp -r --parents "${documents[@]}" "$doc"
	chmod -R u=rwX,go=rX "$doc"
	# Minimal systems drop all of a package's documents but this one.
	cat "$from/THIRD_PARTY_NOTICES" <(printf '\n\nThe licence of shunt itself:\n\n') "$from/LICENSE" >"$doc/copyright"
	mkdir "$root/DEBIAN"
	(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum) >"$root/DEBIAN/md5sums"
	# For dpkg it is ~ that sorts a pre-release before its release.
	cat >"$root/DEBIAN/control" <<-EOF
		Package: shunt
		Version: $(tr - '~' <<<"${version#v}")
		Architecture: $1
		Maintainer: The shunt project
		Installed-Size: $(du -sk --apparent-size "$root/usr" | cut -f1)
		Depends: libc6 (>= $glibc), ca-certificates
		Section: science
		Priority: optional
		Description: inference engine for Mixture-of-Experts language models
		 shunt spreads a model's experts over GPUs or CPU ranks, and serves it to
		 OpenAI clients and to offline batch jobs. A GPU needs NVIDIA's driver and
		 NVRTC; "shunt doctor" says what is missing.
	EOF
	dpkg-deb --root-owner-group -Zxz --build "$root" "$out/shunt_${version#v}_$1.deb" >/dev/null
}

# Runs an archive's binary, arm64's under emulation. The linker ignores a stamp whose variable does not exist, and leaves
# NVML's symbols for the loader to find, so a stub of both libraries shows that they work.
try_archive() (
	local name=shunt_${version#v}_linux_$1 sysroot=$tools/${triples[$1]}/sysroot report
	local folder=$scratch/$name
	tar --extract --file "$out/$name.tar.gz" --directory "$scratch"
	"$tools/bin/${triples[$1]}-gcc" -shared -fPIC -o "$folder/libnvidia-ml.so.1" scripts/release/stub.c
	local shunt=("$folder/shunt")
	if [[ $1 == arm64 ]]; then
		shunt=(env "QEMU_LD_PREFIX=$sysroot" "QEMU_EXECVE=$tools/bin/qemu-execve-aarch64" "$tools/bin/qemu-execve-aarch64" "${shunt[@]}")
	else
		"$sysroot/lib64/ld-linux-x86-64.so.2" --library-path "$sysroot/lib64" "${shunt[@]}" --version >/dev/null
	fi
	scripts/release/serve_once.sh "$version" "$model" "${shunt[@]}"
	report=$(LD_LIBRARY_PATH=$folder SHUNT_NCCL_LIBRARY=$folder/libnvidia-ml.so.1 "${shunt[@]}" doctor --json)
	grep -qF "older than $nccl, which this build was made for" <<<"$report" || fail "the $1 binary has no record of NCCL $nccl: $report"
	grep -qF '"driver": "stub-driver"' <<<"$report" || fail "the $1 binary cannot call NVML: $report"
	echo "it refuses an NCCL older than $nccl, and calls NVML"
)

# Installs the package in a new Debian that has only the essential packages and ours' dependencies, and uses it as nobody.
try_package() {
	mkdir "$scratch/try"
	cp -r "$out/shunt_${version#v}_amd64.deb" "$model" scripts/release/serve_once.sh "$scratch/try"
	chmod -R a+rX "$scratch"
	# shellcheck disable=SC2016 # mmdebstrap gives its hooks the new system's folder as $1
	local inside='chroot --userspec=65534:65534 "$1" env -i PATH=/usr/bin:/bin'
	mmdebstrap --variant=essential --format=null --hook-dir=/usr/share/mmdebstrap/hooks/file-mirror-automount \
		--include="$scratch/try/shunt_${version#v}_amd64.deb" --customize-hook="copy-in $scratch/try /opt" \
		--customize-hook="$inside shunt doctor --selftest" \
		--customize-hook="$inside /opt/try/serve_once.sh $version /opt/try/${model##*/} shunt" \
		$clean_suite /dev/null
}

(($# <= 1)) || fail "usage: $0 [VERSION]" 2
version=${1:-$(default_version)}
[[ $version =~ ^v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?(\+dirty)?$ ]] || fail "'$version' is not a version such as v1.2.3 or v1.2.3-rc.1" 2
[[ $(uname -sm) == 'Linux x86_64' ]] || fail "a release is built on Linux for amd64, and this is $(uname -sm)"
for tool in go git micromamba dpkg-deb mmdebstrap; do
	command -v $tool >/dev/null || fail "$tool is not on PATH; docs/install.md lists what a release needs"
done
nccl=$(sed -n 's/^wire_packages=.*[( ]nccl=\([0-9.]*\).*/\1/p' .ci/run)
[[ $nccl =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || fail "wire_packages in .ci/run pins no NCCL, whose version a release records"
module=$(go list -m)
SOURCE_DATE_EPOCH=$(git log -1 --format=%ct)
export SOURCE_DATE_EPOCH

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
rm -rf "$out"
mkdir -p "$out"

stage "compilers"
install_tools
for arch in amd64 arm64; do
	stage "shunt $version for linux/$arch"
	build $arch
	check_needs $arch
	archive $arch
	package $arch
	try_archive $arch
done
stage "a build for macOS, without the GPU"
GOOS=darwin GOARCH=arm64 CGO_ENABLED=0 go build -trimpath -buildvcs=false -o /dev/null ./cmd/shunt
stage "the amd64 package on a clean Debian $clean_suite"
try_package

# The checksums come last, so that only a release that passed has them.
stage "$out"
cd "$out"
sha256sum shunt_* | tee SHA256SUMS
