# Servers under load, their caches and their start.
# "cache" needs 75 GiB of host memory, and "start" writes 61 GB to $SCRATCH.

part_http() {
	local load=(--concurrency 192 --prompt-len 256 --output-len 256 --requests 384)
	shunt bench offline $qwen --load-format dummy "${load[@]}"
	serve $qwen --load-format dummy
	shunt bench serve "$url" "${load[@]}"
	shunt bench serve "$url" --concurrency 32 --output-len 128 --long-prompt 32768
	python3 -c "import urllib.request as r; print(r.urlopen('$url/metrics').read().decode())" | grep '^shunt_preemptions'
	stop
	"$bin/bench.test" -test.run '^$' -test.bench ServerEvents -test.benchtime 2s | grep ^Benchmark
}

# A turn of a long conversation with recurrent layers; then the tier in host memory, and a transfer between two servers.
part_cache() {
	local shape
	for shape in qwen3.5-35b-a3b qwen3-30b-a3b; do compile $shape & done
	wait
	shunt bench offline scripts/shapes/qwen3.5-35b-a3b --load-format dummy --max-model-len 65536 \
		--concurrency 1 --prompt-len 60000 --turns 6 --turn-len 500 --output-len 2
	timeout 300 python3 scripts/cache_figures.py $qwen --shunt "$bin/shunt"
}

part_start() {
	python3 scripts/random_checkpoint.py $qwen "$scratch/checkpoint"
	for kernels in compiled cached; do
		echo "-- kernels $kernels"
		SHUNT_CACHE=$scratch/cache serve "$scratch/checkpoint"
		stop
	done
}
