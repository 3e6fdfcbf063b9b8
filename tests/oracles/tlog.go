// Checks an export with Go's sumdb/note and sumdb/tlog: tlog EXPORT KEY_FILE OLD_CHECKPOINT PROOF
package main

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// An export's paths are those of Go's tiles, less the height.
type export string

func (export) Height() int                     { return 8 }
func (export) SaveTiles([]tlog.Tile, [][]byte) {}
func (folder export) ReadTiles(tiles []tlog.Tile) (data [][]byte, _ error) {
	for _, tile := range tiles {
		path := strings.NewReplacer("tile/8/data", "tile/entries", "tile/8", "tile").Replace(tile.Path())
		data = append(data, must(os.ReadFile(filepath.Join(string(folder), path))))
	}
	return data, nil
}

func (folder export) entries(size int64) (entries [][]byte) {
	for first := int64(0); first < size; first += 256 {
		tile := tlog.Tile{H: 8, L: -1, N: first / 256, W: 256}
		if size-first < 256 {
			tile.W = int(size - first)
		}
		for bundle := must(folder.ReadTiles([]tlog.Tile{tile}))[0]; len(bundle) > 0; {
			end := 2 + int(binary.BigEndian.Uint16(bundle))
			entries, bundle = append(entries, bundle[2:end]), bundle[end:]
		}
	}
	return entries
}

func open(checkpoint []byte, key note.Verifier) tlog.Tree {
	lines := strings.Split(must(note.Open(checkpoint, note.VerifierList(key))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

// A c2sp.org/tlog-proof. Returns its index.
func checkProof(text string, key note.Verifier) int64 {
	head, checkpoint, _ := strings.Cut(text, "\n\n")
	lines, tree := strings.Split(head, "\n"), open([]byte(checkpoint), key)
	var extra struct {
		Events map[int64]struct{ Entry string }
	}
	check(json.Unmarshal(must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra "))), &extra))
	index := must(strconv.ParseInt(strings.TrimPrefix(lines[2], "index "), 10, 64))
	var proof tlog.RecordProof
	for _, line := range lines[3:] {
		proof = append(proof, must(tlog.ParseHash(line)))
	}
	check(tlog.CheckRecord(proof, tree.N, tree.Hash, index, tlog.RecordHash([]byte(extra.Events[index].Entry))))
	return index
}

func main() {
	folder := export(os.Args[1])
	key := must(note.NewVerifier(strings.TrimSpace(string(must(os.ReadFile(os.Args[2]))))))
	tree, old := open(must(os.ReadFile(os.Args[1]+"/checkpoint")), key), open(must(os.ReadFile(os.Args[3])), key)
	tiles, entries := tlog.TileHashReader(tree, folder), folder.entries(tree.N)

	// The reader proves each tile against the checkpoint.
	var leaves []int64
	for index := range entries {
		leaves = append(leaves, tlog.StoredHashIndex(0, int64(index)))
	}
	for index, hash := range must(tiles.ReadHashes(leaves)) {
		if hash != tlog.RecordHash(entries[index]) {
			log.Fatalf("entry %d is not under the checkpoint", index)
		}
	}
	for index := tree.N - 1; index >= 0; index -= 997 {
		proof := must(tlog.ProveRecord(tree.N, index, tiles))
		check(tlog.CheckRecord(proof, tree.N, tree.Hash, index, tlog.RecordHash(entries[index])))
	}
	check(tlog.CheckTree(must(tlog.ProveTree(tree.N, old.N, tiles)), tree.N, tree.Hash, old.N, old.Hash))
	proved := checkProof(string(must(os.ReadFile(os.Args[4]))), key)
	fmt.Printf("%d entries extend %d, and event %d is proved\n", len(entries), old.N, proved)
}
