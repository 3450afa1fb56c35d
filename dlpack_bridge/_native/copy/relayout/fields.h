// Runs of bit fields to and from a byte for each. Fields fill a byte from its lowest bit.
#ifndef DLB_RELAYOUT_FIELDS_H
#define DLB_RELAYOUT_FIELDS_H

#include <stdint.h>

// Positions and steps count bits, and may be negative.
typedef struct {
    int64_t first, step, count;
    int width;  // 1 to 8
} relayout_fields;

// Each touches only the bytes that hold a field. Packing changes no other bit of them.
void relayout_unpack(uint8_t *values, const uint8_t *data, relayout_fields run);
void relayout_pack(uint8_t *data, const uint8_t *values, relayout_fields run);

#endif
