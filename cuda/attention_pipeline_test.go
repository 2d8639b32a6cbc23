package cuda

import "testing"

// On a card of two multiprocessors, opstest's small steps behave as large ones do on a real card: a persistent block takes
// many tiles, and MLA expands its long chunks although they have few heads.
func TestPrefillOnFewMultiprocessors(t *testing.T) {
	runOnSmallCard(t, 2,
		"Attention/dim=128_kv=1_group=8_norm=each/max=128",
		"Attention/dim=128_kv=2_group=1_norm=all/max=300",
		"Attention/dim=256_kv=1_group=2_norm=each/max=64",
		"Variants/dim=64_kv=1_group=4_norm=all_rotary=32_window=600/max=300",
		"Variants/dim=64_kv=2_group=2_norm=none_window=128_sinks_fp8/max=300",
		"Variants/dim=128_kv=1_group=3_norm=each_rotary=64/max=32",
		"Variants/dim=256_kv=1_group=2_norm=each_rotary=64_gated_fp8/max=32",
		"MLA/long_heads=3_rank=512_rope=64_nope=128_value=128_interleaved/max=420",
		"MLA/long_heads=2_rank=448_rope=64_nope=128_value=128_fp8/max=420",
		"MLA/long_heads=35_rank=512_rope=64_nope=128_value=128_interleaved/max=256")
}
