run: children
	./children

children: children.o
	gcc -pthread -o $@ $<

children.o: children.c
	gcc -g -pipe -c $<
