/* A dynamic program without libc, as Go makes with -buildmode=pie. It exits with status 0. */
void _start(void)
{
#if defined(__x86_64__)
	__asm__("mov $60, %eax; xor %edi, %edi; syscall");
#else
	__asm__("mov x8, 93; mov x0, 0; svc 0");
#endif
}
