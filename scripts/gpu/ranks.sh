# Several ranks on the one card.
# "nccl", "gin", "nvshmem", "faults", "stress", "stress_nvshmem", "served" and "recovery" need NVSHMEM, nvcc, and NCCL 2.30.7 or newer.

part_exchange() {
	shunt bench ep --ep-size 8
	shunt bench ep --ep-size 8 --fp8
	shunt bench ep --ep-size 8 --indexed
	for ranks in 1 4; do bench $olmoe --prefill 0 --decode 128 --ep-size $ranks; done
	"$bin/bench.test" -test.run '^$' -test.bench Reduction/cuda -test.benchtime 100x | grep ^Benchmark
}

# What the exchange reaches of a paced wire, and what it adds to one token. The ranks share the bus, which bounds the rate.
part_wire() {
	for rate in 5 10; do
		shunt bench ep --ep-size 4 --ep-domain-size 2 --tokens 4096 --round-rows 256 --indexed --wire-rate $rate
	done
	shunt bench ep --ep-size 8 --tokens 1
	mkdir "$scratch/short" # with 8 layers, so four ranks add an eighth of the difference to each
	sed -E 's/("num_hidden_layers": *)[0-9]+/\18/' scripts/shapes/qwen3-30b-a3b-fp8/config.json >"$scratch/short/config.json"
	for ranks in 1 4; do bench "$scratch/short" --max-model-len 2048 --prefill 0 --decode 1 --ep-size $ranks; done
}

# The share of a paced wire's time that two-batch overlap hides in four of DeepSeek-V3's layers.
part_overlap() { (cd internal/bench && "$bin/bench.test" -test.run '^$' -test.bench Overlap/cuda -test.benchtime 1x) | grep hidden; }

# The conformance suite between processes, one group at a time.
part_nccl() { run_tests ep/internal/wire '^TestConformance$/^nccl'; }

part_gin() { run_tests ep/internal/wire '^TestConformance$/^gin'; }

part_nvshmem() { run_tests ep/internal/wire '^TestConformance$/^nvshmem'; }

part_ipc() { run_tests ep/peer '^TestCUDAIPC$'; }

part_faults() { run_tests ep/internal/wire 'KilledPeer|FailedCompletion|LostWrite$|OpenWait'; }

# 100,000 rounds with random stalls, over NCCL's paths. The part "tests_ep" has as many over peer.
part_stress() {
	SHUNT_EXCHANGES=37500 run_tests ep/internal/wire BackToBack
}

# between_processes PACKAGE TEST runs as many between two processes, and then 6,000 exchanges in compact rounds. A process that waits
# spins until its time slice ends, which happens about once a round. The last line of progress shows that all have run.
between_processes() {
	local run
	for run in stress:37500 compact_stress:6000; do
		(cd "$1" && SHUNT_EXCHANGES=${run#*:} "$bin/${1##*/}.test" -test.v -test.timeout 9m -test.run "$2/^${run%:*}\$") |
			awk -v last="exchanges=${run#*:} " '{ print; fflush() } index($0, last) { ended = 1 } END { exit !ended }'
	done
}

part_stress_ipc() { between_processes ep/peer TestCUDAIPCPair; }

part_stress_nvshmem() { between_processes ep/internal/wire 'TestConformance/^nvshmem-puts$/ranks=2'; }

# Serves a tiny model over each path between two processes on the card. Here a path that the host lacks is a failure.
part_served() {
	local failed=0
	for path in peer-ipc nvshmem-{mapped,puts} nccl-{windows,sockets,gin,attention-group}; do
		echo "-- $path" && timeout 300 scripts/small_group.sh "$bin/shunt" $path || failed=1
	done
	return $failed
}

part_recovery() {
	for transport in nccl nvshmem; do scripts/kill_worker.sh "$bin/shunt" $transport; done
	for queue in 256 2 always; do scripts/fail_completion.sh "$bin/shunt" $queue; done
}
