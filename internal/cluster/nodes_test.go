package cluster

import (
	"strings"
	"testing"
)

func TestNodesFromFlagsAndLaunchers(t *testing.T) {
	none := Nodes{Rank: -1}
	for _, c := range []struct {
		flags   Nodes
		env     string
		want    Nodes
		refusal string
	}{
		{flags: none, want: Nodes{Count: 1}},
		{flags: none, env: "SLURM_JOB_NUM_NODES=4 SLURM_NODEID=0", want: Nodes{Count: 1}}, // a batch script, outside srun
		{flags: Nodes{Count: 1, Rank: -1}, env: "WORLD_SIZE=2 RANK=1", want: Nodes{Count: 1}},
		{flags: Nodes{2, 1, "a", 0}, want: Nodes{2, 1, "a", defaultPort}},
		{flags: Nodes{2, 0, "a", 5}, env: "NNODES=3 NODE_RANK=1 MASTER_ADDR=b MASTER_PORT=6", want: Nodes{2, 0, "a", 5}},
		{flags: none, env: "WORLD_SIZE=2 RANK=1 MASTER_ADDR=b MASTER_PORT=6", want: Nodes{2, 1, "b", 6}},
		{flags: none, env: "GROUP_WORLD_SIZE=2 WORLD_SIZE=2 GROUP_RANK=1 MASTER_ADDR=::1 MASTER_PORT=6 TORCHELASTIC_USE_AGENT_STORE=True", want: Nodes{2, 1, "::1", 7}},
		{flags: none, env: "LWS_GROUP_SIZE=3 LWS_WORKER_INDEX=2 LWS_LEADER_ADDRESS=x-0.x.default", want: Nodes{3, 2, "x-0.x.default", defaultPort}},
		{flags: none, env: "SLURM_STEP_NUM_NODES=4 SLURM_STEP_NUM_TASKS=4 SLURM_NODEID=3 SLURM_STEP_NODELIST=r[1,3]gpu[08-09]-ib,z", want: Nodes{4, 3, "r1gpu08-ib", defaultPort}},
		{flags: none, env: "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=16", refusal: "once on each node"},
		{flags: none, env: "WORLD_SIZE=two", refusal: `WORLD_SIZE is "two"`},
		{flags: Nodes{Count: 2, Rank: -1}, refusal: "--node-rank"},
		{flags: Nodes{Rank: 1}, refusal: "--nnodes, which is 1"},
		{flags: Nodes{Count: 2}, refusal: "--master-addr"},
	} {
		env := map[string]string{}
		for pair := range strings.FieldsSeq(c.env) {
			name, value, _ := strings.Cut(pair, "=")
			env[name] = value
		}
		got, err := c.flags.Complete(func(name string) string { return env[name] })
		if c.refusal == "" && (err != nil || got != c.want) || c.refusal != "" && (err == nil || !strings.Contains(err.Error(), c.refusal)) {
			t.Errorf("%+v with %q gave %+v, %v", c.flags, c.env, got, err)
		}
	}
}
