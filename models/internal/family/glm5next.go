package family

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
)

// glm5Next has Kimi Delta Attention, with a floor under its decays, in most layers. The others have sparse MLA without rotary
// dimensions, whose indexer picks runs of tokens. Its hyper-connections and its clamped SwiGLU are deepseekV4's, and its routing
// is deepseekV3's. It stands beside a vision tower.
func glm5Next(m *model, c *config) error {
	own, experts := glm5NextSettings{Limit: 10}, sigmoidRouting()
	own.DecayFloor, m.Streams = -5, arch.Streams{Count: 4, Iterations: 20, Eps: 1e-6}
	mla, kda, err := own.read(m, c)
	if err := cmp.Or(err, experts.read(m, c, "sigmoid", "noaux_tc")); err != nil {
		return err
	}
	m.KVHeads, m.HeadDim, m.RoPE = 1, mla.NoPEDim, noRoPE(0)
	m.Names = arch.Names{Body: "model.language_model", OrBody: "model", Head: "lm_head", Extras: []string{"model.visual."}}

	dense, moe := arch.MLP{Name: "mlp", Width: c.IntermediateSize, Limit: own.Limit, ClampOnly: true}, experts.moe(m, "mlp", "gate_proj", "up_proj", "down_proj")
	if moe.Limit, moe.ClampOnly = own.Limit, true; moe.Shared != nil {
		moe.Shared.Limit, moe.Shared.ClampOnly = own.Limit, true
	}
	m.setLayers(func(layer int) (mixer, mlp arch.Block) {
		mixer, mlp = mla, moe
		if c.LayerTypes[layer] == linearAttention {
			mixer = kda
		}
		if experts.MLPTypes[layer] == "dense" {
			mlp = dense
		}
		return mixer, mlp
	})
	for _, l := range m.Layers {
		l[0].Connection, l[1].Connection = "hc_attn_", "hc_ffn_"
	}
	m.setDeepSeekMTP(c, mla, moe) // which has one residual stream
	return nil
}

type glm5NextSettings struct {
	kdaSettings
	DecayFloor float32  `json:"linear_lower_bound"`
	Limit      float32  `json:"swiglu_limit"`
	Pool       int      `json:"index_kpool"`
	Indexers   []string `json:"indexer_types"`

	// These concern the draft layer, and a RoPE that there is not.
	InDrafts    bool `json:"index_share_for_mtp_iteration"`
	Interleaved bool `json:"indexer_rope_interleave"`
}

func (g *glm5NextSettings) read(m *model, c *config) (mla arch.MLA, kda arch.KDA, err error) {
	err = cmp.Or(c.decode(g), c.decode(&mla), c.decode(&mla.Sparse), c.decode(&m.Streams),
		c.checkLayerTypes("layer_types", linearAttention, fullAttention, indexedAttention, "deepseek_sparse_attention"),
		c.want(map[string]any{
			"qk_rope_head_dim": 0.0, "mla_use_nope": true, "mhc": true, "index_kpool_compress": true, "index_kpool_always_select_tail": true,
		}))
	kda, kdaErr := g.kda()
	if g.Linear.DecayFloor != nil {
		g.DecayFloor = *g.Linear.DecayFloor
	}
	kda.DecayFloor, mla.Sparse.Pool, mla.Eps = g.DecayFloor, g.Pool, m.NormEps
	switch {
	case cmp.Or(err, kdaErr) != nil:
		return mla, kda, cmp.Or(err, kdaErr)
	case g.Linear.DecayFloor == nil && (c.isNull("linear_lower_bound") || g.Linear.Floored != nil && !*g.Linear.Floored):
		return mla, kda, errors.New("linear_lower_bound is null or linear_attn_config's safe_gate is false, and glm5_next has a floor under its decays")
	case g.DecayFloor >= 0 || g.Limit <= 0:
		return mla, kda, fmt.Errorf("gate_lower_bound (or linear_lower_bound) is %g and swiglu_limit %g, and must be negative and positive", g.DecayFloor, g.Limit)
	case slices.Contains(g.Indexers, "shared"):
		return mla, kda, errors.New("indexer_types has a layer that shares another's picks, which is not implemented for glm5_next")
	}
	return mla, kda, cmp.Or(
		checkLatentSizes(mla), checkSize("q_lora_rank", mla.QueryRank, 8, maxWidth),
		checkIndexer(mla.Sparse.Indexer, 0), checkPool("index_kpool", g.Pool, mla.Sparse.TopK), checkHyperConnections(m.Streams),
	)
}

// checkPool checks how many tokens share a key of an indexer that picks so many tokens in all.
func checkPool(key string, tokens, picked int) error {
	if tokens < 2 || tokens > 128 || bits.OnesCount(uint(tokens)) != 1 || picked%tokens != 0 {
		return fmt.Errorf("%s is %d, and must be a power of two from 2 to 128 that divides the %d tokens that are picked", key, tokens, picked)
	}
	return nil
}
