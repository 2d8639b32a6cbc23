# What the parts share.

qwen=scripts/shapes/qwen3-30b-a3b olmoe=scripts/shapes/olmoe-1b-7b
port=${PORT:-8471}
url=http://127.0.0.1:$port

shunt() { timeout 300 "$bin/shunt" "$@"; }
bench() { echo "-- $*" && shunt bench model --load-format dummy "$@"; }

# run_tests PACKAGE PATTERN [WRAPPER ...]. A test binary succeeds when nothing matches, and only warns of it.
run_tests() {
	(cd "$1" && "${@:3}" "$bin/${1##*/}.test" -test.timeout 9m -test.run "$2" 2>&1) | awk '{ print; fflush() } /no tests to run/ { none = 1 } END { exit none }'
}

# verdict PACKAGE PATTERN [WRAPPER ...] is run_tests in one line, and with the output only if they fail.
verdict() {
	local output
	if output=$(run_tests "$@"); then
		printf 'ok     %4d s  %s %s\n' $SECONDS "$1" "$2"
	else
		printf 'FAILED %4d s  %s %s\n%s\n' $SECONDS "$1" "$2" "$output"
		return 1
	fi
}

# side_by_side PACKAGE [WRAPPER ...] reads a pattern from each line, and gives its tests a process. Tests mostly wait for the
# compiler, so $JOBS (8) run at once.
side_by_side() {
	export bin && export -f run_tests verdict
	xargs -d '\n' -P "${JOBS:-8}" -I '{}' bash -o pipefail -c 'verdict "$@"' verdict "$1" '{}' "${@:2}"
}

# tests_of PACKAGE prints a pattern for each of its tests.
tests_of() { (cd "$1" && "$bin/${1##*/}.test" -test.list '^Test') | sed 's/.*/^&$/'; }

# compile SHAPE [LAYERS] fills the kernel cache. It starts the shape with a layer of each kind, so that several fit the card: its
# first LAYERS, or two. It only saves time: what it fails to compile, the benchmark compiles.
compile() {
	mkdir -p "$scratch/$1"
	if (($# > 1)); then
		python3 scripts/first_layers.py "scripts/shapes/$1/config.json" "$2"
	else
		sed -E 's/("(num_hidden_layers|full_attention_interval)": *)[0-9]+/\12/; s/("first_k_dense_replace": *)[0-9]+/\11/' "scripts/shapes/$1/config.json"
	fi >"$scratch/$1/config.json"
	shunt bench model "$scratch/$1" --load-format dummy --max-model-len 2048 --prefill 0 --decode 0 >/dev/null || true
}

# compile_all SHAPE:LAYERS ...
compile_all() {
	local shape
	for shape; do compile "${shape%:*}" "${shape#*:}" & done
	wait
	echo "compiled at $SECONDS s"
}

# Starts a server, and prints the time to its first token.
serve() {
	local began=$EPOCHREALTIME
	"$bin/shunt" serve --port "$port" "$@" &
	server=$!
	until shunt bench serve "$url" --concurrency 1 --requests 1 --prompt-len 16 --output-len 1 &>/dev/null; do
		kill -0 "$server" && sleep 0.05 || return
	done
	awk "BEGIN { printf \"first token %.1f s after launch\n\", $EPOCHREALTIME - $began }"
}

stop() {
	grep -E 'VmHWM|RssAnon|RssShmem' "/proc/$server/status" | xargs
	kill "$server" && wait "$server"
}
