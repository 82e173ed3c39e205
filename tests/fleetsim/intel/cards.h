/* The machine's devices are the cards, and then their tiles, which hold all memory and processes. */
#pragma once
#include "abi.h"
#include "machine.h"

enum { MAX_CARDS = 16, MAX_TILES = 4 };

/* These mirror simulator.py, and lie above the faults of machine.h. */
enum { FAULT_WEDGED = 1 << 24, FAULT_UNPRIVILEGED = 1 << 25, FAULT_NOT_IN_SYSMAN = 1 << 26 };

typedef struct {
    const Device *device, *tiles;
    int tile_count, integrated, driver;
    long long largest_allocation;
} Card;

extern Card cards[MAX_CARDS];

bool cards_attach(void);
void describe(const Card *card, int tile, ze_device_properties_t *properties); /* -1 is the whole card */
void give_handles(void **all, uint32_t available, uint32_t *count, void *out);
