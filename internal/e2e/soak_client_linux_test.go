package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// soakRequest is one kind of request. In its body, TEXT stands for a text that is nearly always new, and SIZE for one of a few
// numbers, so that grammars differ and yet all fit their cache.
type soakRequest struct {
	path, body string // the body lacks its closing brace
	// streamEnd is in the last event of its stream. It is empty for a request that cannot be streamed.
	streamEnd string
	refused   bool
}

func soakRequests() (all []soakRequest) {
	const (
		schema   = `{"type":"object","properties":{"a":{"type":"string","maxLength":SIZE},"b":{"type":"boolean"}},"required":["a"],"additionalProperties":false}`
		messages = `"messages":[{"role":"user","content":"TEXT"}],"max_tokens":48`
		input    = `"input":"TEXT","max_output_tokens":48`
		function = `"name":"f","strict":true,"parameters":` + schema
		tool     = `"tools":[{"name":"f","input_schema":` + schema + `}]`
	)
	add := func(path, streamEnd string, bodies ...string) {
		for _, body := range bodies {
			all = append(all, soakRequest{path: path, body: "{" + body, streamEnd: streamEnd})
		}
		all = append(all, soakRequest{path: path, body: `{"messages":7,"input":7,"prompt":{}`, refused: true})
	}
	add("/v1/chat/completions", "[DONE]",
		messages+`,"n":2,"logprobs":true,"top_logprobs":3,"stop":["ab"],"frequency_penalty":0.5`,
		messages+`,"tools":[{"type":"function","function":{`+function+`}}],"tool_choice":"required"`,
		messages+`,"response_format":{"type":"json_schema","json_schema":{"name":"s","schema":`+schema+`}}`,
		messages+`,"reasoning_effort":"low","thinking_token_budget":SIZE,"cache_salt":"TEXT"`)
	add("/v1/completions", "[DONE]",
		`"prompt":["TEXT","2 TEXT"],"echo":true,"logprobs":2,"max_tokens":8`,
		`"prompt":"TEXT","temperature":0,"ignore_eos":true,"max_tokens":96`,
		`"prompt":"TEXT","guided_regex":"([a-f]{SIZE} )+","max_tokens":48`,
		`"prompt":"TEXT","guided_grammar":"root ::= \"(\" root \")\" | [0-9]{SIZE}","max_tokens":48`)
	add("/v1/responses", `"usage":{`,
		input,
		input+`,"previous_response_id":PREVIOUS`,
		input+`,"tools":[{"type":"function",`+function+`}],"tool_choice":"required"`,
		input+`,"store":false,"text":{"format":{"type":"json_schema","name":"s","schema":`+schema+`}}`)
	add("/v1/messages", "message_stop",
		messages+`,"system":"Be brief.","stop_sequences":["ab"]`,
		messages+`,`+tool+`,"tool_choice":{"type":"any"}`,
		`"max_tokens":48,`+tool+`,"messages":[{"role":"user","content":"x"},{"role":"assistant","content":[{"type":"tool_use","id":"t","name":"f","input":{"a":""}}]},`+
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":"t","content":"TEXT"}]}]`)
	add("/v1/messages/count_tokens", "", messages)
	return all
}

// soakClient sends one request after another.
type soakClient struct {
	url    string
	random *rand.Rand
}

// send makes a request, and checks how its reply ends. A client that leaves does so at any point, and checks nothing.
func (c soakClient) send(ctx context.Context, r soakRequest, streams, leaves bool) error {
	text := fmt.Sprint(strings.Repeat("the same start ", c.random.IntN(4)), c.random.Int())
	body := strings.NewReplacer("TEXT", text, "SIZE", fmt.Sprint(1+c.random.IntN(4))).Replace(r.body)
	if strings.Contains(body, "PREVIOUS") {
		_, first, err := c.post(ctx, r.path, `{"input":"`+text+`","max_output_tokens":16}`)
		if err != nil {
			return err
		}
		body = strings.Replace(body, "PREVIOUS", gjson.Get(first, "id").Raw, 1)
	}
	wantStatus, wantText := http.StatusOK, `_tokens":`
	if r.refused {
		wantStatus, wantText = http.StatusBadRequest, `"error":`
	} else if streams && r.streamEnd != "" {
		body, wantText = body+`,"stream":true`, r.streamEnd
	}
	if leaves {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 100*time.Microsecond<<c.random.IntN(12))
		defer cancel()
	}
	status, reply, err := c.post(ctx, r.path, body+"}")
	failed := !r.refused && strings.Contains(reply, `"error":{`)
	if !leaves && (err != nil || failed || status != wantStatus || !strings.Contains(reply, wantText)) {
		return errors.Join(fmt.Errorf("%s %s} gave status %d and\n%s", r.path, body, status, reply), err)
	}
	return nil
}

func (c soakClient) post(ctx context.Context, path, body string) (status int, reply string, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+path, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}
