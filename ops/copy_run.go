package ops

// CopyRun copies a run of rows from each of some tensors to its twin: Out[i][To+t] = In[i][From+t]. A row is an entry of
// the first axis, and a multiple of 4 bytes. What it reads and what it writes must not overlap.
type CopyRun struct {
	Rows     Count
	From, To Tensor // I32 [1], or absent for 0. Only with one of them may Out be a part of a Batch
	In, Out  []Tensor
}

func (CopyRun) op() {}
