/* Finds the definition that a hook stands in for. dlsym would do that too, but it takes the loader's
 * lock, allocates, and replaces what dlerror has to tell: no write or close of libc's does any of that. */
#include "channel.h"

#include <link.h>

/* The loader's list of objects, under glibc's name and under musl's. */
#pragma weak _r_debug
extern struct r_debug *_dl_debug_addr __attribute__((weak));

/* What an object says about its symbols. */
struct symbols {
	const ElfW(Sym) *table;
	const char *names;
	const ElfW(Half) *versions;
	const uint32_t *gnu_hash, *sysv_hash;
};

static struct symbols symbols_of(const struct link_map *object)
{
	struct symbols s = {0};
	for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
		/* glibc has added the object's base to most of these, and musl has not. */
		ElfW(Addr) value = entry->d_un.d_ptr;
		const void *address = (const void *)(value < object->l_addr ? value + object->l_addr : value);
		switch (entry->d_tag) {
		case DT_SYMTAB:
			s.table = address;
			break;
		case DT_STRTAB:
			s.names = address;
			break;
		case DT_VERSYM:
			s.versions = address;
			break;
		case DT_GNU_HASH:
			s.gnu_hash = address;
			break;
		case DT_HASH:
			s.sysv_hash = address;
			break;
		default:
			break;
		}
	}
	return s;
}

/* strcmp may be a sanitizer's, which is not ready when it makes its first calls. */
static bool is_same_name(const char *a, const char *b)
{
	while (*a && *a == *b) {
		a++;
		b++;
	}
	return *a == *b;
}

/* An object may have a function in several versions. One that is hidden is only for programs that name it. */
static bool is_definition(const struct symbols *s, uint32_t index, const char *name)
{
	enum { HIDDEN = 0x8000 };
	const ElfW(Sym) *symbol = &s->table[index];
	bool is_function = symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
	bool is_hidden = s->versions && (s->versions[index] & HIDDEN);
	return is_function && !is_hidden && is_same_name(s->names + symbol->st_name, name);
}

/* Each search returns the symbol's index, or 0. */
static uint32_t search_gnu_hash(const struct symbols *s, const char *name)
{
	uint32_t hash = 5381;
	for (const char *c = name; *c; c++)
		hash = hash * 33 + (uint8_t)*c;
	uint32_t bucket_count = s->gnu_hash[0], first_hashed = s->gnu_hash[1], filter_words = s->gnu_hash[2];
	if (bucket_count == 0)
		return 0;
	const uint32_t *buckets = s->gnu_hash + 4 + filter_words * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
	const uint32_t *hashes = buckets + bucket_count;
	for (uint32_t index = buckets[hash % bucket_count]; index != 0; index++) {
		if (is_definition(s, index, name))
			return index;
		bool ends_bucket = hashes[index - first_hashed] & 1;
		if (ends_bucket)
			break;
	}
	return 0;
}

/* Few objects have only this table, so it serves merely to count their symbols. */
static uint32_t search_all(const struct symbols *s, const char *name)
{
	uint32_t count = s->sysv_hash[1];
	for (uint32_t index = 1; index < count; index++)
		if (is_definition(s, index, name))
			return index;
	return 0;
}

static void *definition_in(const struct link_map *object, const char *name)
{
	struct symbols s = symbols_of(object);
	uint32_t index = 0;
	if (s.gnu_hash)
		index = search_gnu_hash(&s, name);
	else if (s.sysv_hash)
		index = search_all(&s, name);
	return index ? (void *)(object->l_addr + s.table[index].st_value) : NULL;
}

static const struct link_map *first_object(void)
{
	if (&_r_debug)
		return _r_debug.r_map;
	return &_dl_debug_addr ? _dl_debug_addr->r_map : NULL;
}

/* The search ends with libc. No object up to there is ever unloaded, so it needs no lock. */
void *next_definition(const char *name)
{
	bool is_after_us = false;
	for (const struct link_map *object = first_object(); object; object = object->l_next) {
		void *found = is_after_us ? definition_in(object, name) : NULL;
		bool is_libc = definition_in(object, "__libc_start_main") && definition_in(object, "getpid");
		if (found || is_libc)
			return found;
		is_after_us = is_after_us || object->l_ld == _DYNAMIC;
	}
	return NULL;
}
