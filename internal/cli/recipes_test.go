package cli

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

var quotedWord = regexp.MustCompile(`'[^']*'|\S+`)

// words splits a line as a shell would, if it has only single quotes.
func words(line string) []string {
	all := quotedWord.FindAllString(line, -1)
	for i := range all {
		all[i] = strings.Trim(all[i], "'")
	}
	return all
}

// wantSameAs fails unless a line sets just what another does, which kong reads with no translation.
func wantSameAs(t *testing.T, foreign, own string) {
	t.Helper()
	var got, want root
	_, _, err := parse(newParser(t.Context(), &got, &environment{}, func() {}), words(foreign))
	if err != nil {
		t.Errorf("%s: %v", foreign, err)
		return
	}
	if _, err := newParser(t.Context(), &want, &environment{}, func() {}).Parse(words(own)); err != nil {
		t.Fatalf("%s: %v", own, err)
	}
	for _, line := range []*root{&got, &want} {
		line.Serve.Flags.Engine.Config, line.Batch.Flags.Engine.Config, line.Plan.Memory.Config = "", "", ""
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s\nis not read as\n%s", foreign, own)
	}
}

// recipes are what follows `vllm serve` or `sglang serve` for some model M, and the same in shunt's own words.
var recipes = [][2]string{
	{"M --enable-reasoning --reasoning-parser deepseek_r1", "M --reasoning-parser think"},
	{"M --tensor-parallel-size 8 --max-model-len 262144", "M --tensor-parallel-size 8 --max-model-len 262144"},
	{"M --trust-remote-code -tp 8 --enable-expert-parallel", "M --tensor-parallel-size 8"},
	{"M --trust-remote-code --data-parallel-size 8 --enable-expert-parallel", "M --ep-size 8 --tensor-parallel-size 1"},
	{"M -tp 2 -dp 4 -ep --max-num-seqs 16", "M --ep-size 8 --tensor-parallel-size 2 --max-num-seqs 64"},
	{"M --max-model-len 32k --enable-auto-tool-choice --tool-call-parser qwen3_coder", "M --max-model-len 32000 --tool-call-parser qwen3_coder"},
	{"M --max_model_len=32K --gpu_memory_utilization 0.95 --tensor_parallel_size 4", "M --max-model-len 32768 --gpu-memory-utilization 0.95 --tensor-parallel-size 4"},
	{"--model M --max-model-len auto --dtype bfloat16 --kv-cache-dtype fp8_e4m3", "M --kv-cache-dtype fp8"},
	{"--trust-remote-code M --max-model-len -1 --async-scheduling --max-num-batched-tokens 1K", "M --max-num-batched-tokens 1024"},
	{
		"M --tool-call-parser glm47 --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm gpt-4o -tp 4",
		"M --tool-call-parser glm45 --reasoning-parser think --served-model-name glm --served-model-name gpt-4o --tensor-parallel-size 4",
	},
	{
		`M --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}' --max-model-len 128K`,
		`M --hf-overrides '{"rope_scaling": {"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}' --max-model-len 131072`,
	},
	{
		`M --hf-overrides.rope_parameters.factor 2.0 --hf_overrides.rope_parameters.rope_type=yarn`,
		`M --hf-overrides '{"rope_parameters":{"factor":2.0,"rope_type":"yarn"}}'`,
	},
	{
		`M --reasoning-parser qwen3 --language-model-only --default-chat-template-kwargs '{"enable_thinking": false}' --enable-prefix-caching`,
		`M --reasoning-parser think --default-chat-template-kwargs '{"enable_thinking": false}'`,
	},
	{`M -q fp8 --speculative-config '{"method": "ngram"}' --limit-mm-per-prompt.video 0`, "M --quantization fp8 --speculate ngram"},
	{
		"M --api-key first-key second-key --disable-log-requests --enable-chunked-prefill --distributed-executor-backend mp -pp 1 --swap-space 0",
		"M --api-key first-key --api-key second-key",
	},
	{"M -dp 2 --enable-eplb --num-redundant-experts 2 --block-size 16", "M --ep-size 2 --tensor-parallel-size 1 --redundant-experts 2"},
	{"--model-path M --tp 8 --context-length 65536 --reasoning-parser qwen3", "M --tensor-parallel-size 8 --max-model-len 65536 --reasoning-parser think"},
	{"--model-path M --tp-size 4 --tool-call-parser qwen25 --mem-fraction-static 0.85", "M --tensor-parallel-size 4 --tool-call-parser hermes --gpu-memory-utilization 0.85"},
	{"--model M --enable-two-batch-overlap", "M --enable-dbo"},
	{"M --no-enable-dbo --dbo-decode-token-threshold 64", "M --no-enable-dbo --dbo-decode-token-threshold 64"},
	{"--model M --tp 8 --ep 2 --trust-remote-code --enable-metrics --log-level warning --log-level INFO", "M --tensor-parallel-size 8 --ep-size 8"},
	{
		"--model-path M --tp 8 --dp 8 --enable-dp-attention --enable-dp-lm-head --moe-dense-tp-size 1 --chunked-prefill-size 4096 --max-running-requests 32",
		"M --ep-size 8 --tensor-parallel-size 1 --max-num-batched-tokens 512 --max-num-seqs 32",
	},
	{"--model-path M --tp-size 8 --attn-dp-size 2 --ep-size 8", "M --ep-size 8 --tensor-parallel-size 4"},
	{
		`--model-path M --dp-size 2 --tp 2 --enable-deterministic-inference --json-model-override-args '{"rope_theta": 5000}'`,
		`M --ep-size 4 --tensor-parallel-size 2 --deterministic --hf-overrides '{"rope_theta": 5000}'`,
	},
}

// readyWatcher stops a server as soon as it has logged that it is ready.
type readyWatcher struct {
	bytes.Buffer
	stop func()
}

func (w *readyWatcher) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("msg=ready")) {
		w.stop()
	}
	return w.Buffer.Write(p)
}

func TestRecipesStartAServer(t *testing.T) {
	model := scripted.Folder(t, map[string]string{"config.json": `{"model_type": "qwen3_moe", "vocab_size": 331, "hidden_size": 128,
		"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16, "intermediate_size": 128,
		"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 262144, "rope_theta": 1e6,
		"rms_norm_eps": 1e-6, "hidden_act": "silu"}`})
	for name, value := range map[string]string{"DEVICE": "cpu", "LOAD_FORMAT": "dummy", "PORT": "0", "MAX_NUM_SEQS": "2", "MAX_MODEL_LEN": "0"} {
		t.Setenv("SHUNT_"+name, value)
	}
	for _, recipe := range recipes {
		wantSameAs(t, "serve "+recipe[0], "serve "+recipe[1])
		ctx, stop := context.WithCancel(t.Context())
		log := &readyWatcher{stop: stop}
		status := run(ctx, words("serve "+strings.Replace(recipe[0], "M ", model+" ", 1)), &environment{stdout: log, stderr: log})
		if status != exitDone || ctx.Err() == nil {
			t.Errorf("%s gave status %d:\n%s", recipe[0], status, log)
		}
		stop()
	}
}

func TestOtherForeignLines(t *testing.T) {
	for _, c := range [][2]string{
		{
			"serve M -tp 2 -dp 8 --data-parallel-size-local 4 --data-parallel-start-rank 4 --data-parallel-address n0 --data-parallel-rpc-port 13345 --headless",
			"serve M --ep-size 16 --tensor-parallel-size 2 --nnodes 2 --node-rank 1 --master-addr n0 --master-port 13345",
		},
		{
			"serve --model-path M --tp 16 --dist-init-addr n0:5000 --nnodes 2 --node-rank 0",
			"serve M --tensor-parallel-size 16 --master-addr n0 --master-port 5000 --nnodes 2 --node-rank 0",
		},
		{"serve M --quantization awq_marlin --load-format safetensors --max-model-len 25.6k", "serve M --quantization awq --max-model-len 25600"},
		{"serve M --load-format gguf", "serve M"},
		{`serve M --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'`, "serve M --speculate mtp --num-speculative-tokens 2"},
		{"serve M --speculative-config.method eagle3 --speculative-config.model D", "serve M --draft-model D"},
		{"serve M --enable-trace --otlp_traces_endpoint c:4317 --enable-tokenizer-info-endpoint", "serve M --otlp-traces-endpoint c:4317"},
		{"plan M -tp 4 -dp 2 --port 1 --tool-call-parser hermes", "plan M --gpus 8 --tensor-parallel-size 4"},
		{"--log_level debug bench model M -tp 2", "bench model M --tensor-parallel-size 2 --log-level debug"},
		{"bench ep --ep_size 2 --top_k=4", "bench ep --ep-size 2 --top-k 4"},
	} {
		wantSameAs(t, c[0], c[1])
	}
	t.Setenv("SHUNT_TENSOR_PARALLEL_SIZE", "2")
	wantSameAs(t, "serve M -dp 3", "serve M --ep-size 6")
}

func TestVLLMsKeyStillGuardsTheServer(t *testing.T) {
	t.Setenv("VLLM_API_KEY", "old")
	wantSameAs(t, "serve M", "serve M --api-key old")
	wantSameAs(t, "serve M --api-key given", "serve M --api-key given")
	wantSameAs(t, "chat --url U", "chat --url U")
	t.Setenv("SHUNT_API_KEY", "new")
	wantSameAs(t, "serve M", "serve M --api-key new")
}

func TestOwnLinesAreUntouched(t *testing.T) {
	for _, line := range []string{
		"serve --served-model-name small ./model", "serve --api-key a --api-key b ./model --port 0", "serve --served-model-name a,b",
		"serve --deterministic ./model --no-escape-control-tokens --ep-size 8 --tensor-parallel-size 4 --max-num-seqs 9",
		"serve --deterministic=false --allowed-origins * --allowed-origins http://a_b.example -- -model",
		"batch -i - -o - M", "batch -iin_put -o out=put --overwrite", "batch --input-file a --output-file b",
		"--log-format json chat --system-prompt 'Be_brief. --tp 2' --temperature 0.5", "chat --system-prompt=-x --system-prompt ''",
		"plan M --decode 1,2 --decode 3 --tensor-parallel-size 8", "doctor --selftest", "bench serve http://h --served-model-name a",
	} {
		wantSameAs(t, line, line)
	}
}

func TestEveryRefusalIsNamedAtOnce(t *testing.T) {
	got := runLine(t, "", words(`serve M --enforce-eager --dtype float16 -pp 2 --enable-lora --lora-modules a=b c=d --kv-cache-dtype fp8_e5m2 -O3
		--seed 1 --speculative-config.method medusa --no-enable-prefix-caching --tool-call-parser pythonic --hf-token hf_secret --prot 1
		--limit-mm-per-prompt '{"image": 1}' --quantization bitsandbytes --trust-remote-code=false --headless --port`)...)
	for _, says := range []string{
		"--enforce-eager: shunt records", "--dtype: activations", "-pp: there is no pipeline", "--enable-lora: there is no LoRA", "--lora-modules: there",
		`--kv-cache-dtype: "fp8_e5m2" is none of auto`, "-O3: shunt records", "--seed: send a seed", "--speculative-config.method: it needs the method",
		"--no-enable-prefix-caching: prefix caching is always on", `--tool-call-parser: "pythonic"`, "--hf-token: set HF_TOKEN",
		"--prot: shunt has no such flag; did you mean --port?", "--limit-mm-per-prompt: only text", `--quantization: "bitsandbytes"`,
		"--trust-remote-code: it takes no value", "--headless: node 0", "--port: it needs a value",
	} {
		got.expect(t, exitUsage, says)
	}
	if strings.Contains(got.stderr, "hf_secret") {
		t.Error("the token is shown")
	}

	for line, says := range map[string]string{
		"serve --served-model-name a M --api-key b c":    "name the model first",
		"serve --api-key first-key second-key":           "name the model first",
		"serve M --model N":                              `also given as "M"`,
		"serve M --tp 8 --dp 3 --enable-dp-attention":    "3 attention groups do not divide the 8 ranks",
		"serve M -tp 2 -dp 2 --ep-size 8":                "it makes 4 ranks",
		"serve M -tp two -dp 2":                          `-tp: "two" is not a whole number`,
		"serve M -dp 0":                                  "must be a number from 1",
		"serve M -dp 8 -dpl 3":                           "equal share",
		"serve M --tp 4 --moe-dense-tp-size 1":           "over 4 ranks",
		"serve M --chunked-prefill-size -1":              "must be a number from 1",
		"serve M --dist-init-addr n0":                    "missing port",
		"serve M --max-model-len 1.5K":                   "decimal suffix k",
		"serve M --max-model-len 32kb":                   "not a number such as",
		"serve M --max-model-len 99999999999999999999G":  "too large",
		"serve M --hf-overrides {a:1}":                   "takes a JSON object",
		"serve M --default-chat-template-kwargs []":      "takes a JSON object",
		"serve M --default-chat-template-kwargs.tools 1": `cannot set "tools"`,
		"batch M -i a -o b --port 1":                     "it is for shunt serve",
	} {
		runLine(t, "", words(line)...).expect(t, exitUsage, says)
	}

	help := runLine(t, "", "serve", "--enforce-eager", "--help")
	if help.status != exitDone || !strings.Contains(help.stdout, "--hf-overrides") || strings.Contains(help.stdout, "trust-remote-code") {
		t.Errorf("the help is %+v", help)
	}
}

func writeTemp(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestConfigFile(t *testing.T) {
	file := writeTemp(t, "\uFEFF"+strings.ReplaceAll(`# as for vllm serve
model: M
port: 9000
tensor_parallel_size: 2
dp: 2
max-model-len: 32K
revision: 1e10
served-model-name: [a, b]
api-key: from-the-file
trust-remote-code: true
enforce-eager: false
deterministic: yes
escape-control-tokens: False
quantization: null
default-chat-template-kwargs:
  enable_thinking: no
  tone: "no"
`, "\n", "\r\n"))
	const common = ` --revision 1e10 --no-escape-control-tokens --default-chat-template-kwargs '{"enable_thinking":false,"tone":"no"}'`
	const asInFile = " --ep-size 4 --tensor-parallel-size 2 --max-model-len 32768 --served-model-name a --served-model-name b --deterministic" + common
	t.Setenv("SHUNT_PORT", "1")
	wantSameAs(t, "serve --config "+file, "serve M --port 9000 --api-key from-the-file"+asInFile)
	wantSameAs(t, "batch -i a -o b --config "+file, "batch M -i a -o b"+asInFile)
	t.Setenv("SHUNT_CONFIG", file)
	wantSameAs(t, "serve N -tp 4 --context-length 9 --served-model-name c --api-key k --deterministic=false",
		"serve N --port 9000 --api-key k --ep-size 8 --tensor-parallel-size 4 --max-model-len 9 --served-model-name c"+common)

	for text, says := range map[string]string{
		"port: 1\nenable-prefix-caching: false": "line 2: prefix caching is always on",
		"enforce-eager: true\nprot: 1":          "did you mean --port",
		"tp: 2\ntensor-parallel-size: 4":        "line 1 sets that too",
		"api-key:":                              "it is empty",
		"port: [1, 2]":                          "it takes one value",
		"port:8000":                             "a colon, a space and a value",
		"port: 1\n\thost: a":                    "line 2",
		"port: 1\n---\nport: 2":                 "a second document",
		"config: other.yaml":                    "only for the command line",
		"hf-overrides: &a {b: *a}":              "contains itself",
		strings.Repeat("#", 1<<20+1):            "a file of flags may have",
	} {
		runLine(t, "", "serve", "--config", writeTemp(t, text)).expect(t, exitUsage, says)
	}
	runLine(t, "", "serve", "--config", file+"x").expect(t, exitUsage, "no such file")
}
