# Tests, and accuracy against transformers.
# "trained" trains for $TRAIN_SECONDS (30).

part_quick() { scripts/quick_gate.sh "$bin"; }

part_tests() {
	run_tests cuda 'Operations|Deterministic|Multiprocessor|WhichChunks|Fill'
	run_tests models 'Test(Families|Teams|Host|Drafters|DraftLayersRoundALargeHead)$/cuda'
	run_tests engine 'Test(SameBits|Drafts|Decoding|Endings|Meters|Teams|FP8Experts|Rebalancing|HostAgrees|StalledHost|TiersChange|SnapshotsServe|Transfers)/cuda'
	run_tests ep 'Test(Conformance$|RandomGroups|BackToBack|BadID|AbsentRank|TransportError|RouterRow|WaitedTime|Team)/cuda'
	run_tests ep 'TestLayers//cuda'
}

part_sanitizer() {
	local memcheck=(compute-sanitizer --tool memcheck --error-exitcode 1)
	run_tests cuda 'Operations/(tuned|portable)/ops' "${memcheck[@]}"
	run_tests ep 'Conformance$/cuda$/(one_rank|FP8|replicas|fetched)' "${memcheck[@]}"
}

# NVFP4, MXFP8, act-order and GGUF's types.
part_quantised() {
	run_tests cuda 'Test(Operations|Deterministic)/tuned/(ops|invariant)/Quantised/(nvfp4|mxfp8|int4-ordered|blocks)'
	run_tests cuda 'TestOperations/portable/ops/Quantised/(nvfp4|mxfp8|int4-ordered)'
	run_tests cuda 'TestLargestTiles/./ops/Quantised'
	run_tests cuda 'TestOperations/deterministic/ops/Quantised/blocks/Linear' # the tiled kernel, which small layers otherwise skip
	run_tests models 'TestFamilies/cuda/(nvfp4|mixed|act-order|int8)'
	run_tests models 'TestBlocksErrLessThanInt8/cuda$'
	run_tests models 'TestConverted(Families|DraftLayers)/cuda$/(deepseek_v4|drafts)'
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
