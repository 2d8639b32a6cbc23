# The speed of whole models.
# "large", "sparse_speed" and "hybrid_speed" give the median of $REPEAT (3) runs. "large" takes the shapes whose names match $SHAPES (all).

part_model() { bench $qwen --prefill 512,2048,8192 --decode 1,2,3,4,5,8,9,16,17,32,33,64,65,128,129; }

part_long() { bench $qwen --prefill 32768 --decode 1,4 --prompt-len 32768 --repeat 1; }

# One sequence in each precision, and what --deterministic costs it.
part_latency() {
	local flags=(--prefill 0 --decode 1 --max-num-seqs 1 --max-model-len 1024 --max-num-batched-tokens 512)
	for shape in "$qwen"{,-fp8,-awq}; do bench "$shape" "${flags[@]}"; done
	bench $qwen "${flags[@]}" --deterministic
}

# The models that need expert parallelism: MLA, recurrent layers, FP8 and 4 bits. Each row also runs under --deterministic.
part_large() {
	local failed=0 rows shape prefill decode flag
	rows=$(
		grep -E -- "${SHAPES-}" <<-END
			qwen3.5-35b-a3b           8192        0
			qwen3-30b-a3b-fp8         8192        128
			qwen3-30b-a3b-awq         0           32,128
			qwen3-30b-a3b             8192        0
			gpt-oss-20b               0           32
			deepseek-v3-8-layers-fp8  8192,32768  0
			kimi-k2.5-6-layers        8192        128
		END
	) || { echo "no shape matches '$SHAPES'" && return 1; }
	for flag in false true; do
		while read -r shape _; do
			SHUNT_DETERMINISTIC=$flag compile "$shape" </dev/null &
			[[ $shape != *-layers* ]] || wait $! # two of these would not fit beside the others
		done <<<"$rows"
		wait
	done
	echo "compiled at $SECONDS s"
	while read -r shape prefill decode; do
		for flag in "" --deterministic; do
			bench "scripts/shapes/$shape" --prefill "$prefill" --decode "$decode" --repeat "${REPEAT:-3}" ${flag:+"$flag"} </dev/null |
				tee -a "$scratch/large" || failed=1
		done
	done <<<"$rows"
	echo "-- tokens a second, by default and under --deterministic, and what that loses"
	awk '$1 == "--" { shape = $2; sub(/.*\//, "", shape); deterministic = $NF == "--deterministic" }
		$1 != "prefill" && $1 != "decode" { next }
		{ row = sprintf("%-26s %-7s %5d", shape, $1, $1 == "decode" ? $2 : $3) }
		!deterministic { usual[row] = $4 }
		deterministic && usual[row] > 0 { printf "%s %9.0f %9.0f %5.1f%%\n", row, usual[row], $4, 100 * (1 - $4 / usual[row]) }' "$scratch/large"
	return $failed
}

part_families() {
	local shapes=scripts/shapes
	bench $shapes/qwen3-30b-a3b-fp8 --decode 1,128
	bench $shapes/deepseek-v2-lite --decode 32
	bench $shapes/qwen3.5-35b-a3b --decode 32
	bench $shapes/deepseek-v3-8-layers-fp8 --prefill 0 --decode 128 --repeat 1
	bench $shapes/gpt-oss-20b --decode 1,256 --repeat 1
	shunt bench offline $shapes/gpt-oss-20b --load-format dummy --concurrency 256 --requests 256 --prompt-len 1000 --output-len 1000
	serve $shapes/gpt-oss-120b --load-format dummy
	shunt bench serve "$url" --concurrency 64 --requests 64 --prompt-len 1000 --output-len 100
	stop
}

# shares SHAPE:LAYERS ... gives the share of the limit in a prefill of 8,192 tokens, and in a decode of 32 sequences.
shares() {
	local failed=0 shape
	compile_all "$@"
	for shape; do bench "scripts/shapes/${shape%:*}" --prefill 8192 --decode 32 --max-num-seqs 32 --max-model-len 16384 --repeat "${REPEAT:-3}" || failed=1; done
	return $failed
}

part_sparse_speed() { shares deepseek-v3.2-8-layers-fp8:4 glm-5.3-8-layers-fp8:4 deepseek-v4-flash-16-layers:4 minimax-m3-7-layers:4; }

# In two turns, since the shapes of a turn share the card while they compile.
part_hybrid_speed() {
	local failed=0
	"$bin/cuda.test" -test.run '^$' -test.bench Scan -test.benchtime 10x | grep ^Benchmark
	shares gemma-4-26b-a4b:6 nemotron-3-nano:6 kimi-linear-16-layers:4 glm5-next-8-layers-fp8:4 qwen4-exp-16-layers:4 glm-4.7-flash:2 || failed=1
	shares qwen3.5-27b:4 laguna-xs.2-fp8:2 granite-4.0-h-small:6 || failed=1
	return $failed
}

# near_and_far SHAPE SEQUENCES PREFILL decodes with 8K and with 128K of context.
near_and_far() {
	local flags=("scripts/shapes/$1" --decode "$2" --max-num-seqs 4 --max-model-len 135168 --gpu-memory-utilization 0.97 --repeat 1)
	bench "${flags[@]}" --prompt-len 8192 --prefill "$3"
	bench "${flags[@]}" --prompt-len 131072 --prefill 0
}

# Sparse attention's cost with a long context, and a prefill of 64K tokens beside DeepSeek-V3's dense one.
part_sparse_long() {
	compile_all deepseek-v3.2-8-layers-fp8:4 deepseek-v3-8-layers-fp8:4
	near_and_far deepseek-v3.2-8-layers-fp8 1,2 65536
	bench scripts/shapes/deepseek-v3-8-layers-fp8 --prefill 65536 --decode 0 --max-num-seqs 4 --max-model-len 135168 --repeat 1
}

part_sparse_long_others() {
	local shape shapes=(glm-5.3-8-layers-fp8 deepseek-v4-flash-16-layers minimax-m3-7-layers glm5-next-8-layers-fp8 qwen4-exp-16-layers)
	compile_all "${shapes[@]/%/:4}"
	for shape in "${shapes[@]}"; do near_and_far "$shape" 1 65536; done
}
