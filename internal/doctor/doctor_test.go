package doctor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/engine"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/internal/dl/dltest"
	"github.com/shunt/shunt/internal/inventory"
	"github.com/shunt/shunt/internal/launch"
	"github.com/shunt/shunt/ops"
)

const tinyModel = "../../models/testdata/olmoe"

func openCPUs(ranks int) (backends []ops.Backend, err error) {
	for range ranks {
		backends = append(backends, cpu.New(cpu.Options{Threads: 1}))
	}
	return backends, nil
}

func TestMain(m *testing.M) {
	if !IsChild() {
		os.Exit(m.Run())
	}
	fmt.Println(Serve())
}

// on returns an exam of a kind of device, whose children are this test binary.
func on(kind launch.Kind, cards ...int) Exam {
	return Exam{Options: launch.Options{Device: launch.Device{Kind: kind, Cards: cards}, Program: &launch.Program{Path: os.Args[0]}}}
}

func expect(t *testing.T, r *Report, check string, status Status, says ...string) {
	t.Helper()
	for _, f := range r.Findings {
		if f.Check == check && f.Status == status {
			dltest.Expect(t, errors.New(f.Detail), says...)
			return
		}
	}
	t.Errorf("no %s of %s in\n%v", status, check, r)
}

func atLoad(t *testing.T, name, body string) string {
	return dltest.Build(t, filepath.Join(t.TempDir(), name),
		"#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\n__attribute__((constructor)) static void f(void) {"+body+"}")
}

func TestLibrariesCannotKillTheDoctor(t *testing.T) {
	t.Setenv("SHUNT_NVRTC_LIBRARY", atLoad(t, "a.so", "*(volatile int *)0 = 1;"))
	t.Setenv("SHUNT_NCCL_LIBRARY", dltest.Build(t, t.TempDir()+"/b.so",
		"#include <unistd.h>\nint ncclGetVersion(int *v) { *v = 23007; return write(1, \"noise\", 5) < 0; }"))
	t.Setenv("SHUNT_NVSHMEM_LIBRARY", atLoad(t, "c.so", `puts("last words\033[2J"); exit(0);`))
	exam := on(launch.CPU)
	exam.Model, exam.Folder = "tiny", tinyModel
	r, err := Examine(t.Context(), exam, time.Minute)
	dltest.Expect(t, err)
	expect(t, r, "nvrtc", Note, "while loading NVRTC, the process died", "SIGSEGV")
	expect(t, r, "nccl", Note, "2.30.7", "b.so", "No headers")
	expect(t, r, "nvshmem", Note, "exit status 0", "last words")
	expect(t, r, "model", OK, "tiny fits")
	if text := r.String(); !r.OK || strings.Contains(text, "\033") || strings.Contains(text, "goroutine") {
		t.Errorf("got %q", text)
	}
}

func TestADriverThatHangs(t *testing.T) {
	t.Setenv("LD_LIBRARY_PATH", filepath.Dir(atLoad(t, "libcuda.so.1", "for (;;) pause();")))
	r, err := Examine(t.Context(), on(launch.CUDA), 2*time.Second)
	dltest.Expect(t, err)
	expect(t, r, "device", Failure, "while starting the CUDA driver, the process gave no answer in 2s")
	dltest.Expect(t, errors.New(r.Host.NCCL.Problem), "not examined")

	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(100*time.Millisecond, cancel)
	if _, err := Examine(ctx, on(launch.Auto), time.Hour); !errors.Is(err, context.Canceled) {
		t.Errorf("when interrupted, got %v", err)
	}
}

func TestFindings(t *testing.T) {
	judged := func(e Exam, change func(*Report)) *Report {
		library := dl.Installation{Path: "/lib/x.so", Version: "13.0", CUDA: 13, Headers: "/include"}
		gpu := inventory.GPU{GPU: cuda.GPU{Name: "H100", Capability: 90, NVLinks: 18, NVLinkPeers: []int{1}}, NICs: []string{"mlx5_0:1"}, NICPath: "a PCIe switch"}
		r := &Report{}
		r.GPUs, r.Host = []inventory.GPU{gpu, gpu}, inventory.Host{Platform: "linux/amd64", GPUs: 2, Driver: library, NVRTC: library, NCCL: library, NVSHMEM: library}
		change(r)
		e.judge(r)
		return r
	}
	healthy := func(*Report) {}
	noGPU := func(r *Report) { r.GPUs, r.Host.GPUs, r.Host.Driver = nil, 0, dl.Installation{Problem: "no libcuda"} }
	oldNVCC := func(r *Report) { r.NVCC.Problem = "shunt needs 12.2 or newer" }
	oldNCCL := func(r *Report) { r.Host.NCCL.Problem = "too old.\nInstall" }
	placed := func(workers ...inventory.Affinity) func(*Report) {
		return func(r *Report) { r.Placement.Workers = workers }
	}
	dualPort := func(settings map[string]string) func(*Report) {
		return func(r *Report) {
			r.NCCLSettings, r.Host.NICs = settings, []inventory.NIC{
				{Device: "mlx5_0", Port: 1, Active: true, Link: "Ethernet", PCI: "pci0/0000:18:00.0"},
				{Device: "mlx5_1", Port: 1, Active: true, Link: "Ethernet", PCI: "pci0/0000:19:00.0"},
				{Device: "mlx5_2", Port: 1, Active: true, Link: "Ethernet", PCI: "pci0/0000:19:00.1"},
			}
		}
	}
	unmerged := map[string]string{"NCCL_IB_MERGE_NICS": "0"}
	for _, c := range []struct {
		exam   Exam
		change func(*Report)
		check  string
		status Status
		says   string
	}{
		{Exam{}, healthy, "transport", OK, "nccl: it is preferred on CUDA 13; failing that, peer"},
		{Exam{Options: launch.Options{EPSize: 4}}, healthy, "transport", OK, "peer: ranks share a GPU"},
		{on(launch.CUDA, 1), healthy, "transport", OK, "peer: one rank"},
		{Exam{}, oldNCCL, "transport", Warning, "Not nccl: too old."},
		{on(launch.CPU), oldNCCL, "nccl", Warning, "too old"},
		{Exam{Options: launch.Options{Transport: "nccl"}}, oldNCCL, "transport", Failure, "Install"},
		{Exam{}, noGPU, "device", Note, "no GPU was found"},
		{on(launch.CUDA), noGPU, "device", Failure, "no libcuda"},
		{Exam{}, func(r *Report) { r.CardProblem = "sm_75" }, "device", Warning, "the CPU, since the GPUs cannot be used: sm_75"},
		{Exam{}, func(r *Report) { r.Host.Driver.Problem = "CUDA_ERROR_SYSTEM_NOT_READY" }, "driver", Warning, "fabricmanager"},
		{Exam{}, func(r *Report) { r.GPUs[1].NVLinks = 16 }, "nvlink", Warning, "GPU 1 has 16 links up"},
		{Exam{}, func(r *Report) { r.Host.NICs, r.Host.IBGDA.NIC = []inventory.NIC{{Active: true}}, true }, "ibgda", Note, "install GDRCopy"},
		{Exam{}, func(r *Report) { r.Host.NVRTC = dl.Installation{Problem: "cannot compile for sm_120"} }, "device", Warning, "cannot be used: cannot compile for sm_120"},
		{Exam{}, healthy, "affinity", OK, "workers run on any CPU"},
		{Exam{}, placed(inventory.Affinity{Card: 1, NUMANode: 1, CPUs: []int{4, 5, 6, 7}}), "affinity", OK, "cuda:1: NUMA node 1, CPUs 4-7"},
		{Exam{}, placed(inventory.Affinity{Problem: "it has too few"}), "affinity", Warning, "cuda:0: any CPU, since it has too few"},
		{Exam{}, dualPort(nil), "gin", Warning, "mlx5_1:1 and mlx5_2:1 are ports of one NIC"},
		{Exam{}, dualPort(unmerged), "gin", OK, "the fabric: NCCL_IB_MERGE_NICS=0\nNCCL_GIN_TYPE=2 takes"},
		{Exam{}, dualPort(map[string]string{"NCCL_CROSS_NIC": "0"}), "gin", Warning, "NCCL_CROSS_NIC=0 rules GIN out"},
		{Exam{}, dualPort(map[string]string{"NCCL_GIN_ENABLE": "0"}), "gin", Note, "GIN is off"},
		{on(launch.CPU), func(r *Report) { dualPort(nil)(r); r.Host.Verbs.Problem = "no libibverbs" }, "nodes", OK, "no libibverbs"},
		{Exam{}, oldNVCC, "nvcc", Note, "needs 12.2"},
		{Exam{}, func(r *Report) { oldNVCC(r); r.Host.NICs = []inventory.NIC{{Active: true}} }, "nvcc", Warning, "slower than GIN"},
		{Exam{Model: "m"}, func(r *Report) { r.Model.Problem = "does not fit" }, "model", Failure, "does not fit"},
		{Exam{Model: "m"}, func(r *Report) { r.Model.Plan = engine.Plan{Context: 512, WantedContext: 4096} }, "model", Warning, "512 tokens of its 4096"},
		{Exam{Selftest: true}, func(r *Report) { r.Kernels.Problem = "wrong" }, "kernels", Failure, "wrong"},
	} {
		r := judged(c.exam, c.change)
		if expect(t, r, c.check, c.status, c.says); r.OK != (c.status != Failure) {
			t.Errorf("OK is %v in\n%v", r.OK, r)
		}
	}
	if report := judged(Exam{}, dualPort(unmerged)).String(); strings.Contains(report, "ports of one NIC") {
		t.Errorf("a remedy that was taken is still asked for:\n%s", report)
	}
	dltest.Expect(t, errors.New(judged(Exam{}, healthy).String()), "sm_90", "18 links, to 1", "mlx5_0:1, through a PCIe switch")
}

func TestPlanKeepsTheCacheApart(t *testing.T) {
	plan := func(tokens int) engine.DevicePlan {
		backends, _ := openCPUs(2)
		p, err := engine.PlanMemory(engine.Config{Model: tinyModel, Backends: backends, Transport: peer.Connect, MaxModelLen: 64, CacheTokens: tokens})
		dltest.Expect(t, err)
		return p.Devices[0]
	}
	if small, large := plan(1024), plan(2048); small.Fixed <= 0 || large.Fixed != small.Fixed || large.Cache != 2*small.Cache {
		t.Errorf("got %+v, and with twice the cache %+v", small, large)
	}
}

// The plan's fields belong to package engine, where nothing shows that scripts read them.
func TestFormatKeepsThePlansFields(t *testing.T) {
	text, err := json.Marshal(Report{Model: Model{Plan: engine.Plan{Devices: make([]engine.DevicePlan, 1)}}})
	dltest.Expect(t, err)
	for _, field := range strings.Fields("context wanted_context seats step_tokens devices.0.free devices.0.fixed devices.0.cache " +
		"devices.0.weights devices.0.windows devices.0.cache_tokens") {
		if !gjson.GetBytes(text, "model.plan."+field).Exists() {
			t.Errorf("format 1 has %s, which %s lacks", field, text)
		}
	}
}

// forgetful drops the last operation of every program.
type forgetful struct{ *cpu.Backend }

func (b forgetful) Record(list ...ops.Op) (ops.Program, error) {
	return b.Backend.Record(list[:max(len(list)-1, 0)]...)
}

func TestSelftest(t *testing.T) {
	if got := testKernels(openCPUs, 0); got.Problem != "" || got.Passed == 0 || got.Passed >= got.Cases {
		t.Errorf("with no time, the kernels gave %+v", got)
	}
	if got := testExchange(openCPUs, 2); got.Problem != "" || got.Passed != got.Cases {
		t.Errorf("the exchange gave %+v", got)
	}
	broken := func(ranks int) (backends []ops.Backend, err error) {
		for range ranks {
			backends = append(backends, forgetful{cpu.New(cpu.Options{Threads: 1})})
		}
		return backends, nil
	}
	if kernels, exchange := testKernels(broken, time.Minute), testExchange(broken, 1); kernels.Problem == "" || exchange.Problem == "" {
		t.Errorf("a broken back end gave %+v and %+v", kernels, exchange)
	}
}
