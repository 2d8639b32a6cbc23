package tier

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"time"
	"unsafe"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ops"
)

// shelf is the two files of one kind of cache. Numbers are in the machine's byte order.
//
//	KIND.index   a header, then a record for each entry
//	KIND.data    the entries, all of one size
//
// Nothing is written in any order that a crash could upset: an entry counts only if its record's checksum says so.
type shelf struct {
	kvcache.Region
	index, data *os.File
	header      header
	punchHole   func(file *os.File, offset, size int64) error // the system's, except in tests
}

type header struct {
	Format   [16]byte
	Identity Identity
	Entry    int64 // its bytes
	_        int64
}

const format = "shunt kv cache 1"

// Identity is a hash of all that an entry's bytes depend on, besides its key.
type Identity [32]byte

type record struct {
	Key     kvcache.Key
	Written int64  // in Unix nanoseconds; 0 if there is no entry
	Sum     uint32 // CRC-32C of the header, the key and the entry
	_       [12]byte
}

const headerSize, recordSize = int64(unsafe.Sizeof(header{})), int64(unsafe.Sizeof(record{}))

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// adopt makes the files those of an identity and a size. It reports whether it had to drop another's entries.
func (s *shelf) adopt(r kvcache.Region, id Identity) (foreign bool, _ error) {
	s.Region, s.header = r, header{Format: [16]byte([]byte(format)), Identity: id, Entry: r.EntryBytes()}
	found := make([]header, 1)
	n, err := s.index.ReadAt(ops.Bytes(found), 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return false, err
	} else if found[0] == s.header {
		return false, s.shrink(r.Entries)
	} else if err := s.shrink(0); err != nil {
		return false, err
	}
	_, err = s.index.WriteAt(ops.Bytes([]header{s.header}), 0)
	return n > 0, err
}

// shrink drops the entries from the given one on.
func (s *shelf) shrink(entries int) error {
	for file, size := range map[*os.File]int64{s.index: recordAt(int32(entries)), s.data: s.entryAt(int32(entries))} {
		if info, err := file.Stat(); err != nil {
			return err
		} else if info.Size() > size {
			if err := file.Truncate(size); err != nil {
				return err
			}
		}
	}
	return nil
}

func recordAt(entry int32) int64 { return headerSize + int64(entry)*recordSize }

func (s *shelf) entryAt(entry int32) int64 { return int64(entry) * s.header.Entry }

func (s *shelf) records() ([]record, error) {
	info, err := s.index.Stat()
	if err != nil {
		return nil, err
	}
	all := make([]record, min(max(0, info.Size()-headerSize)/recordSize, int64(s.Entries)))
	_, err = s.index.ReadAt(ops.Bytes(all), headerSize)
	return all, err
}

// list returns what the index says that the files hold, the oldest first. Only reading an entry shows whether they do.
func (s *shelf) list() (stored []kvcache.Stored, _ error) {
	all, err := s.records()
	for entry, r := range all {
		if r.Written != 0 {
			stored = append(stored, kvcache.Stored{Key: r.Key, Entry: int32(entry)})
		}
	}
	slices.SortFunc(stored, func(a, b kvcache.Stored) int { return cmp.Compare(all[a.Entry].Written, all[b.Entry].Written) })
	return stored, err
}

func (s *shelf) sum(key kvcache.Key, content []byte) (sum uint32) {
	for _, part := range [][]byte{ops.Bytes([]header{s.header}), ops.Bytes([]kvcache.Key{key}), content} {
		sum = crc32.Update(sum, castagnoli, part)
	}
	return sum
}

func (s *shelf) write(entry int32, key kvcache.Key, content []byte) error {
	if _, err := s.data.WriteAt(content, s.entryAt(entry)); err != nil {
		return err
	}
	return s.setRecord(entry, record{Key: key, Written: time.Now().UnixNano(), Sum: s.sum(key, content)})
}

func (s *shelf) setRecord(entry int32, r record) error {
	_, err := s.index.WriteAt(ops.Bytes([]record{r}), recordAt(entry))
	return err
}

func (s *shelf) read(entry int32, key kvcache.Key, content []byte) error {
	r := make([]record, 1)
	_, indexErr := s.index.ReadAt(ops.Bytes(r), recordAt(entry))
	_, dataErr := s.data.ReadAt(content, s.entryAt(entry))
	if err := cmp.Or(indexErr, dataErr); err != nil {
		return fmt.Errorf("reading entry %d of %s: %w", entry, s.data.Name(), err)
	} else if r[0].Sum != s.sum(key, content) {
		return fmt.Errorf("entry %d of %s does not match its checksum", entry, s.data.Name())
	}
	return nil
}

// erase removes some entries for good.
func (s *shelf) erase(unwanted func(record) bool) error {
	all, err := s.records()
	if err != nil {
		return err
	}
	for entry, r := range all {
		if r.Written == 0 || !unwanted(r) {
			continue
		}
		// The record goes last, since without it no later erasure would know whose the bytes are.
		if err := s.wipe(int32(entry)); err != nil {
			return err
		} else if err := s.setRecord(int32(entry), record{}); err != nil {
			return err
		}
	}
	return errors.Join(s.data.Sync(), s.index.Sync())
}

// wipe makes an entry's bytes read as zeros.
func (s *shelf) wipe(entry int32) error {
	if s.punchHole(s.data, s.entryAt(entry), s.header.Entry) == nil {
		return nil
	}
	_, err := s.data.WriteAt(make([]byte, s.header.Entry), s.entryAt(entry))
	return err
}
