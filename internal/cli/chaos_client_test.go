package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"
)

// requests has every kind of state that a sequence must get back: a seed, penalties, a bias, a grammar, and a prompt
// whose scores take several steps. Their tokens are among the first 67, which every tiny checkpoint has.
// A model's drafter samples with the noise that will judge it, so a random one is often right at a high temperature.
func requests() (bodies []string) {
	for i, settings := range []string{
		`"temperature":0,"ignore_eos":true`,
		`"temperature":8,"top_p":0.9,"repetition_penalty":1.3,"frequency_penalty":0.5,"logit_bias":{"50":2},"ignore_eos":true`,
		`"temperature":30,"structured_outputs":{"regex":"([A-F]{3}-[0-9]{2};){9}"}`,
		`"temperature":30,"echo":true,"ignore_eos":true`,
	} {
		bodies = append(bodies, fmt.Sprintf(`{"prompt":[%s9],"max_tokens":%d,"seed":%d,"logprobs":1,%s`, strings.Repeat("50,30,", 1+50*i), 40-7*i, i, settings))
	}
	return bodies
}

func postCompletion(ctx context.Context, url, body string) (*http.Response, error) {
	return http.DefaultClient.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, url+"/completions", strings.NewReader(body))))
}

// stream returns a reply's text, tokens and logprobs, however they were grouped into events.
func stream(ctx context.Context, url, body string, onEvent func()) (string, error) {
	response, err := postCompletion(ctx, url, body+`,"stream":true}`)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var parts [3]string
	lines := bufio.NewScanner(response.Body)
	for lines.Buffer(nil, 1<<20); lines.Scan(); {
		switch data := strings.TrimPrefix(lines.Text(), "data: "); {
		case data == "[DONE]":
			return fmt.Sprint(parts), nil
		case gjson.Get(data, "error").Exists():
			return "", fmt.Errorf("status %d: %s", response.StatusCode, data)
		case gjson.Get(data, "choices").Exists():
			onEvent()
			parts[0] += gjson.Get(data, "choices.0.text").Str
			for i, field := range []string{"tokens", "token_logprobs"} {
				for _, value := range gjson.Get(data, "choices.0.logprobs."+field).Array() {
					parts[1+i] += value.Raw + " "
				}
			}
		}
	}
	return "", errors.Join(io.ErrUnexpectedEOF, lines.Err())
}

var maxTokens = regexp.MustCompile(`"max_tokens":\d+`)

// handOver takes a router's part: one server reads the prompt, and the other streams the reply.
func handOver(ctx context.Context, prefill, decode, body string, onEvent func()) (string, error) {
	first := maxTokens.ReplaceAllString(body, `"max_tokens":1`) + `,"kv_transfer_params":{"do_remote_decode":true}}`
	response, err := postCompletion(ctx, prefill, first)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	params := gjson.GetBytes(reply, "kv_transfer_params")
	if err != nil || !params.IsObject() {
		return "", errors.Join(fmt.Errorf("the prefill gave status %d: %s", response.StatusCode, reply), err)
	}
	return stream(ctx, decode, body+`,"kv_transfer_params":`+params.Raw, onEvent)
}

// salter gives requests salts, which change no token. Half are new, so that caches must travel and are evicted. The others are
// of any age, so that each tier is read.
type salter struct {
	random *rand.Rand
	client int
	used   int
}

func (s *salter) salt(body string) string {
	n := s.used
	if n > 0 && s.random.IntN(2) == 0 {
		n = s.random.IntN(n)
	} else {
		s.used++
	}
	return fmt.Sprintf(`%s,"cache_salt":"%d-%d"`, body, s.client, n)
}
