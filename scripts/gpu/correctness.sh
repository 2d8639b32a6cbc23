# Tests, and accuracy against transformers.
# The parts "sanitizer*" need compute-sanitizer. "trained" trains for $TRAIN_SECONDS (30).

part_quick() { scripts/quick_gate.sh "$bin"; }

# Two tests only compile, for every card, and .ci/run has those.
part_tests_cuda() { tests_of cuda | grep -v 'KernelsCompile\|KernelsFitOtherCards' | side_by_side cuda; }

part_tests_models() { tests_of models | side_by_side models; }

part_tests_engine() {
	tests_of engine | side_by_side engine
	run_tests engine/internal/runner .
}

part_tests_ep() {
	tests_of ep | side_by_side ep
	tests_of ep/paced | side_by_side ep/paced
}

memcheck=(compute-sanitizer --tool memcheck --error-exitcode 1)

# sanitize KERNELS checks every operation. The cases are shared out by their first letter, and Quantised's by that of their format.
sanitize() {
	printf "^TestOperations$/$1/ops/^%s\n" '[A-C]' '[D-K]' '[L-P]' 'Q/^[a-h]' 'Q/^i' 'Q/^[^a-i]' '[^A-Q]' | side_by_side cuda "${memcheck[@]}"
}

part_sanitizer() { sanitize tuned; }

part_sanitizer_portable() { sanitize portable; }

part_sanitizer_rest() {
	printf '%s\n' '^TestQuick$/deterministic' '^TestQuick'{Prompts,Swap}'$' | side_by_side cuda "${memcheck[@]}"
	printf '^TestConformance$/cuda$/%s\n' one_rank FP8 replicas fetched | side_by_side ep "${memcheck[@]}"
}

part_accuracy() { python3 scripts/accuracy.py random "$scratch/layers" --cache "$scratch/expected" --shunt "$bin/shunt"; }

part_widths() { TMPDIR=$scratch python3 scripts/accuracy.py families --shunt "$bin/shunt"; }

part_sparse_widths() { TMPDIR=$scratch python3 scripts/accuracy.py families deepseek_v32 glm_moe_dsa deepseek_v4{,-bf16} minimax_m3_vl_text --shunt "$bin/shunt"; }

part_hybrid_widths() {
	TMPDIR=$scratch python3 scripts/accuracy.py families gemma4_text nemotron_h kimi_linear glm5_next_text qwen4_exp_text granitemoehybrid laguna --shunt "$bin/shunt"
}

part_derived_widths() { TMPDIR=$scratch python3 scripts/accuracy.py families glm4_moe_lite qwen3_vl_moe_text qwen3_5_text --shunt "$bin/shunt"; }

# Trains three small models side by side, and judges them.
part_trained() {
	local jobs=() failed=0 attention job
	for attention in grouped-query latent recurrent; do
		TMPDIR=$scratch OMP_NUM_THREADS=4 python3 scripts/accuracy.py train $attention "$scratch/$attention" \
			--seconds "${TRAIN_SECONDS:-30}" --judge --shunt "$bin/shunt" &
		jobs+=($!)
	done
	for job in "${jobs[@]}"; do wait "$job" || failed=1; done
	return $failed
}
