// Packs and unpacks runs of bit fields.
#include "fields.h"

#include "engine.h"

ALWAYS_INLINE int64_t byte_of(int64_t position) {
    return (position - (position & 7)) / 8;
}

ALWAYS_INLINE uint8_t read_field(const uint8_t *data, int64_t position, int width) {
    const uint8_t *byte = data + byte_of(position);
    int shift = (int)(position & 7);
    unsigned window = byte[0] | (shift + width > 8 ? (unsigned)byte[1] << 8 : 0);
    return (uint8_t)(window >> shift & ((1u << width) - 1));
}

ALWAYS_INLINE void write_field(uint8_t *data, int64_t position, int width, unsigned value) {
    uint8_t *byte = data + byte_of(position);
    int shift = (int)(position & 7);
    unsigned mask = ((1u << width) - 1) << shift, bits = value << shift & mask;
    byte[0] = (uint8_t)((byte[0] & ~mask) | bits);
    if (shift + width > 8) byte[1] = (uint8_t)((byte[1] & ~(mask >> 8)) | bits >> 8);
}

// Lowest byte first on any processor. Compilers make one move of each loop.
ALWAYS_INLINE uint64_t load_word(const uint8_t *from) {
    uint64_t word = 0;
    UNROLLED for (int i = 0; i < 8; i++) word |= (uint64_t)from[i] << 8 * i;
    return word;
}

ALWAYS_INLINE void store_word(uint8_t *to, uint64_t word) {
    UNROLLED for (int i = 0; i < 8; i++) to[i] = (uint8_t)(word >> 8 * i);
}

// The next two take as much of a run without gaps as is quick, and return how many fields that was.
// Eight fields are `width` bytes, and move as a word that reaches into the fields after them.
static int64_t unpack_bytes(uint8_t *values, const uint8_t *bytes, int64_t count, int width) {
    if (width == 4) {
        for (int64_t i = 0; i < count / 2; i++) {
            values[2 * i] = bytes[i] & 15;
            values[2 * i + 1] = bytes[i] >> 4;
        }
        return count / 2 * 2;
    }
    int64_t done = 0;
    for (; (count - done) * width >= 64; done += 8, bytes += width) {
        uint64_t word = load_word(bytes);
        UNROLLED for (int fields = 4; fields > 0; fields /= 2) {
            uint64_t mask = low_bits(fields * width, fields * 16);
            word = (word & mask) | (word >> fields * width & mask) << fields * 8;
        }
        store_word(values + done, word);
    }
    return done;
}

static int64_t pack_bytes(uint8_t *bytes, const uint8_t *values, int64_t count, int width) {
    if (width == 4) {
        for (int64_t i = 0; i < count / 2; i++)
            bytes[i] = (uint8_t)((values[2 * i] & 15) | values[2 * i + 1] << 4);
        return count / 2 * 2;
    }
    int64_t done = 0;
    for (; (count - done) * width >= 64; done += 8, bytes += width) {
        uint64_t word = load_word(values + done);
        UNROLLED for (int fields = 1; fields < 8; fields *= 2) {
            uint64_t mask = low_bits(fields * width, fields * 16);
            word = (word & mask) | (word >> fields * 8 & mask) << fields * width;
        }
        store_word(bytes, word);
    }
    return done;
}

// The fields before the first that starts a byte. With gaps, all.
ALWAYS_INLINE int64_t ragged_start(relayout_fields run) {
    int64_t count = run.step == run.width ? 0 : run.count;
    while (count < run.count && ((run.first + count * run.step) & 7) != 0) count++;
    return count;
}

void relayout_unpack(uint8_t *values, const uint8_t *data, relayout_fields run) {
    const int64_t ragged = ragged_start(run);
    int64_t i = 0;
    for (; i < ragged; i++) values[i] = read_field(data, run.first + i * run.step, run.width);
    if (i < run.count)
        i += unpack_bytes(values + i, data + byte_of(run.first + i * run.step), run.count - i,
                          run.width);
    for (; i < run.count; i++) values[i] = read_field(data, run.first + i * run.step, run.width);
}

void relayout_pack(uint8_t *data, const uint8_t *values, relayout_fields run) {
    const int64_t ragged = ragged_start(run);
    int64_t i = 0;
    for (; i < ragged; i++) write_field(data, run.first + i * run.step, run.width, values[i]);
    if (i < run.count)
        i += pack_bytes(data + byte_of(run.first + i * run.step), values + i, run.count - i,
                        run.width);
    for (; i < run.count; i++) write_field(data, run.first + i * run.step, run.width, values[i]);
}
