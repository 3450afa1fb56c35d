/* The walker's growing arrays, and its table of objects by address. */
#include "trees.h"

int grow_array(void *items, Py_ssize_t *room, Py_ssize_t needed, size_t size) {
    Py_ssize_t count = Py_MAX(Py_MAX(needed, 6), 2 * *room);
    void *old, *grown = new_block((size_t)count, size);
    if (!grown) return -1;
    memcpy(&old, items, sizeof old);
    if (old) memcpy(grown, old, (size_t)*room * size);
    free_block(old);
    memcpy(items, &grown, sizeof grown);
    *room = count;
    return 0;
}

static Entry *entry_for(const Indices *indices, const PyObject *object) {
    if (!indices->table) {
        const Entry *entry = indices->few;
        while (entry < indices->few + indices->count && entry->object != object) entry++;
        return (Entry *)entry;
    }
    size_t mask = ((size_t)1 << indices->bits) - 1;
    size_t at = (size_t)((uintptr_t)object * UINT64_C(0x9E3779B97F4A7C15) >> (64 - indices->bits));
    while (indices->table[at].object && indices->table[at].object != object) at = (at + 1) & mask;
    return &indices->table[at];
}

int reserve_indices(Indices *indices, Py_ssize_t count) {
    Entry *old = indices->table;
    Py_ssize_t size = old ? (Py_ssize_t)1 << indices->bits : indices->count;
    if (count <= (old ? size / 2 : FEW_ENTRIES)) return 0;
    int bits = 5;
    while (((Py_ssize_t)1 << bits) / 2 < count) bits++;
    Entry *table = new_zeroed_block((size_t)1 << bits, sizeof(Entry));
    if (!table) return -1;
    indices->table = table;
    indices->bits = bits;
    for (Py_ssize_t at = 0; at < size; at++) {
        Entry entry = old ? old[at] : indices->few[at];
        if (entry.object) *entry_for(indices, entry.object) = entry;
    }
    free_block(old);
    return 0;
}

Py_ssize_t *index_of(Indices *indices, const PyObject *object) {
    Entry *entry = entry_for(indices, object);
    if (indices->table ? !entry->object : entry == indices->few + indices->count) {
        *entry = (Entry){object, -1};
        indices->count++;
    }
    return &entry->index;
}
