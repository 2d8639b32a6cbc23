# What sampling, grammars and --deterministic cost, and what drafts gain.
# "structured" needs $TOKENIZER, the path of Qwen's tokenizer.json.

part_sampling() { bench $qwen --prefill 0 --decode 1,128 --full-sampling; }

part_structured() { python3 scripts/structured_cost.py $qwen "${TOKENIZER:?}" --shunt "$bin/shunt"; }

part_deterministic() { bench $qwen --deterministic; }

# with_drafts "RATE ..." [FLAG ...] decodes without drafts, and then with the draft layer at each forced rate of acceptance.
with_drafts() {
	local flags=(scripts/shapes/qwen3.5-35b-a3b --prefill 0 --output-len 128 --repeat 1 --gpu-memory-utilization 0.97 "${@:2}")
	bench "${flags[@]}"
	for rate in $1; do bench "${flags[@]}" --speculate mtp --force-acceptance "$rate"; done
}

part_drafts() { with_drafts "0.9 0.8" --decode 1,32 --max-num-seqs 32 --max-model-len 2048 --max-num-batched-tokens 2048; }

# The first case includes the few steps in which the engine learns that drafts are wrong, so it runs again.
part_drafts_wrong() { with_drafts 0 --decode 1,1,2,8,32,128 --prompt-len 16 --max-num-seqs 128 --max-model-len 1024 --max-num-batched-tokens 2048; }

part_drafts_long() { with_drafts "0.9 0.8" --decode 1 --max-num-seqs 1 --prompt-len 32768 --max-model-len 34816; }

part_drafts_trained() { python3 scripts/accuracy.py train recurrent "$scratch/drafting" --drafts --seconds 20 --shunt "$bin/shunt"; }
