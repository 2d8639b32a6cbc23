package family

import (
	"cmp"
	"slices"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
)

// qwen2MoE has a shared expert beside the routed ones, with a gate of its own.
func qwen2MoE(m *model, c *config) error {
	own := struct {
		qwenSettings
		QKVBias bool `json:"qkv_bias"`
	}{qwenSettings{SparseStep: 1, WindowLayers: 28}, true}
	if err := cmp.Or(c.decode(&own), m.setHeads(c)); err != nil {
		return err
	}
	windows, err := own.windows(c, func(layer int) bool { return layer%2 == 0 && layer < own.WindowLayers })
	if err := cmp.Or(err, own.setExperts(m, c, true)); err != nil {
		return err
	}
	m.setLayers(func(layer int) (mixer, mlp arch.Block) {
		return arch.Attention{QKVBias: own.QKVBias, Window: windows[layer]}, own.mlp(m, c, layer)
	})
	return nil
}

// qwenSettings are those that the later Qwen families have kept.
type qwenSettings struct {
	UseWindow    bool `json:"use_sliding_window"`
	WindowLayers int  `json:"max_window_layers"`

	Normalize   bool  `json:"norm_topk_prob"`
	SharedWidth int   `json:"shared_expert_intermediate_size"`
	SparseStep  int   `json:"decoder_sparse_step"`
	DenseLayers []int `json:"mlp_only_layers"`
}

func (q *qwenSettings) windows(c *config, windowed func(layer int) bool) ([]int, error) {
	if !q.UseWindow || c.isNull("sliding_window") {
		return make([]int, c.Layers), nil
	}
	return c.windows(4096, windowed)
}

func (q *qwenSettings) sparse(layer int) bool {
	return (layer+1)%q.SparseStep == 0 && !slices.Contains(q.DenseLayers, layer)
}

func (q *qwenSettings) setExperts(m *model, c *config, shared bool) error {
	err := cmp.Or(m.setExperts(c, "moe_intermediate_size", c.ExpertWidth), checkSize("decoder_sparse_step", q.SparseStep, 1, maxLayers))
	if shared {
		err = cmp.Or(err, checkSize("shared_expert_intermediate_size", q.SharedWidth, 8, maxWidth))
	} else {
		q.SharedWidth = 0
	}
	for layer := 0; err == nil && layer < c.Layers; layer++ {
		if !q.sparse(layer) {
			return c.checkDenseWidth()
		}
	}
	return err
}

func (q *qwenSettings) mlp(m *model, c *config, layer int) arch.Block {
	if m.Experts == 0 || !q.sparse(layer) {
		return c.denseMLP(false)
	}
	moe := m.moe(ops.Route{Normalize: q.Normalize})
	if q.SharedWidth > 0 {
		moe.Shared = &arch.MLP{Name: "shared_expert", Width: q.SharedWidth, OutputGate: "shared_expert_gate"}
	}
	return moe
}
