# A card that is too small for its model.
# The parts "small_*" each write up to 32 GB to $SCRATCH, and need as much host memory again. "small_gguf" needs the package gguf.

# small_card MODEL [FLAG ...] runs within 12 GiB, of which 768 MiB go to the context, kernels and graphs. It shows the plan, and the
# times of the bus and the CPU.
small_card() {
	local share
	share=$(nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits | awk '{ s = 11520 / $1; print (s < 1 ? s : 1) }')
	echo "-- $*"
	SHUNT_LOG_LEVEL=info shunt bench model "$@" --device cuda:0 --cpu-experts auto --gpu-memory-utilization "$share" \
		--max-num-seqs 1 --max-model-len 8448 --prefill 8192 --decode 1 2>&1
}

small_checkpoint() {
	rm -rf "$scratch/small" # of a part that failed
	python3 scripts/random_checkpoint.py "$1" "$scratch/small"
	small_card "$scratch/small"
	rm -r "$scratch/small"
}

part_small_fp8() { small_checkpoint $qwen-fp8; }

part_small_awq() { small_checkpoint $qwen-awq; }

part_small_gguf() {
	rm -rf "$scratch/small" && mkdir "$scratch/small"
	python3 scripts/random_gguf.py $qwen/config.json "$scratch/small/Q4_K_M.gguf" --type Q4_K_M
	small_card "$scratch/small/Q4_K_M.gguf"
	rm -r "$scratch/small"
}

# Whether weights from files run as fast as dummy ones on one host, with what could make them differ.
part_small_files() {
	mkdir "$scratch/half"
	sed -E 's/("num_hidden_layers": *)[0-9]+/\124/' $qwen/config.json >"$scratch/half/config.json"
	grep -sH . /sys/devices/system/node/online /sys/kernel/mm/transparent_hugepage/enabled || true
	small_checkpoint "$scratch/half"
	grep -s thp_fault /proc/vmstat || true
	small_card "$scratch/half" --load-format dummy
	grep -s thp_fault /proc/vmstat || true
}
